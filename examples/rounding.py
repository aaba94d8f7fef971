"""How far does rounding its weights move a language model? Usage: rounding.py [MODEL [TOKENS]]"""

import copy
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM

import natloss.lm


def rounded(model, bits, group=32):
    """A copy in which each group of the body's matrix entries has one scale and so many bits."""
    model, levels = copy.deepcopy(model), 2 ** (bits - 1) - 1
    for layer in model.base_model.modules():
        weight = getattr(layer, "weight", None)
        if weight is not None and weight.ndim == 2 and not isinstance(layer, torch.nn.Embedding):
            groups = weight.data.view(-1, group)
            scale = groups.abs().amax(1, keepdim=True).clamp(1e-30) / levels
            groups.copy_((groups / scale).round() * scale)
    return model


def reports(name="openai-community/gpt2", tokens=8192):
    """On the opening of each topic in Python's own help."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = [text[:2000] for text in dict.fromkeys(topics.values())]
    for bits in (8, 4):
        smaller = rounded(model, bits)
        yield bits, natloss.lm.evaluate(smaller, texts, reference=model, max_tokens=int(tokens))


if __name__ == "__main__":
    for bits, report in reports(*sys.argv[1:]):
        print(
            f"{bits} bits: KL {report.kl['mean']:.6f}, perplexity "
            f"{report.comparison['perplexity']:.2f} to {report.perplexity:.2f}, the same top token "
            f"{report.top_agreement:.1%} of the time"
        )
