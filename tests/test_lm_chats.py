"""Chats: which tokens are scored, under templates of the sorts that models have."""

import re

import numpy as np
import pytest
import transformers
from language_models import TEMPLATE, chat, chat_tokenizer, nudged, plainly, prose, tiny, tokenizer

from natloss.lm import evaluate
from natloss.lm._texts import Fields, read
from natloss.lm._transformers.tokenizer import TransformersTokenizer

# The first answer repeats its question, and the second is spelled like the role before it.
CHAT = chat("the loss 日本語", "the loss 日本語", "is it?", " assistant\n")
ANSWERS = ["the loss 日本語<|end|>", "assistant<|end|>"]
EACH = "{%% for m in messages %%}%s{%% endfor %%}"


def encoded(record, made):
    (document,) = read([record], Fields(), [])
    return TransformersTokenizer(made, "the model").encode_chat(document.content, "a chat")


def scored_runs(record, made):
    found = encoded(record, made)
    edges = np.flatnonzero(np.diff(found.is_target, prepend=False, append=False)).reshape(-1, 2)
    return [made.decode(found.ids[start:stop]) for start, stop in edges]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, ANSWERS),
        (TEMPLATE + "<s>", ANSWERS),
        # Only the last turn gets a block for reasoning, so no shorter chat is a prefix of this one.
        (TEMPLATE.replace("{{ m.c", "{{ '<think></think>\n' if loop.last }}{{ m.c"), ANSWERS),
        (
            EACH % "<|turn|>{{ m.content | trim }} <|end|>",
            ["the loss 日本語 <|end|>", "assistant <|end|>"],
        ),
        (EACH % "{{ m.role }}:\n{{ m.content | trim }}|\n", ["the loss 日本語", "assistant"]),
        (
            TEMPLATE.replace("{{ m.c", "{% generation %}{{ m.c").replace(
                "<|end|>", "{% endgeneration %}<|end|>"
            ),
            ANSWERS,
        ),
    ],
    ids=["plain", "closed", "reasoning", "spaced", "no end of turn", "marked"],
)
def test_the_answers_are_scored_with_their_ends_of_turn(template, expected):
    assert scored_runs(CHAT, chat_tokenizer(template=template)) == expected


def test_an_empty_answer_and_a_call_of_a_tool():
    calls = "{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}<|end|>"
    made = chat_tokenizer(template="{{ tools[0].name }}" + TEMPLATE.replace("<|end|>", calls))
    record = chat("a", "", "b", None) | {"tools": [{"name": "sum"}]}
    record["messages"][-1]["tool_calls"] = [{"name": "sum"}]
    assert scored_runs(record, made) == ["<|end|>", "sum()<|end|>"]
    assert encoded(record, made).text.startswith(b"sum<|turn|>")


@pytest.mark.parametrize("context", [64, 7])
def test_the_figures_are_those_of_the_answers(context):
    made, model, reference = chat_tokenizer(), nudged(tiny()), tiny()
    records = [chat(prose(9, k), prose(4 + k, k + 9).strip()) for k in range(3)]
    report = evaluate(model, records, tokenizer=made, reference=reference, context=context)
    losses, kl = [], []
    for record in records:
        text = made.apply_chat_template(record["messages"], tokenize=False)
        ids = made(text)["input_ids"][:-1]
        prompt = made(text[: text.index("assistant\n") + len("assistant\n")])["input_ids"]
        expected = plainly(model, [ids], context, context // 2, reference)
        losses += list(expected["cross_entropy"][len(prompt) - 1 :])
        kl += list(expected["kl"][len(prompt) - 1 :])
    assert report.tokens == len(losses)
    assert report.bytes == sum(len(each["messages"][1]["content"].encode()) for each in records)
    assert report.cross_entropy == pytest.approx(np.mean(losses), rel=1e-5)
    assert report.kl["mean"] == pytest.approx(np.mean(kl), rel=1e-5)


@pytest.mark.parametrize(
    ("opening", "start_token", "count"),
    [("{{ bos_token }}", "auto", 1), ("{{ bos_token }}", "every-window", 1), ("", "auto", 0),
     ("", "every-window", 1)],
)  # fmt: skip
def test_no_start_token_is_doubled(opening, start_token, count):
    made, model, windows = chat_tokenizer("pieces", opening + TEMPLATE), tiny(), []
    model.model.embed_tokens.register_forward_hook(lambda _, given, __: windows.extend(given[0]))
    options = {"start_token": start_token, "context": 30, "batch_size": 1}
    report = evaluate(model, [chat("a", prose(12))], tokenizer=made, **options)
    windows = [window.tolist() for window in windows if len(window) > 8]  # less the trial calls
    assert len(windows) > 1 and {window.count(0) for window in windows} == {count}
    assert windows[0][count] == made.convert_tokens_to_ids("<|turn|>")
    assert report.start_token == ("every-window" if count else "none")


def test_every_form_of_a_chat_gives_one_result():
    turns = chat("the loss", "is small")["messages"]
    parts = [{"type": "text", "text": "is "}, {"type": "text", "text": "small"}]
    shared = [{"from": "human", "value": "the loss"}, {"from": "gpt", "value": "is small"}]
    forms = [
        {"conversations": shared},
        {"prompt": "the loss", "completion": "is small"},
        {"prompt": turns[:1], "completion": np.array(turns[1:])},
        {
            "messages": [turns[0] | {"tool_calls": None}, turns[1] | {"content": parts}],
            "text": None,
        },
    ]
    model, made = tiny(), chat_tokenizer()
    expected = evaluate(model, [{"messages": turns}], tokenizer=made)
    assert [evaluate(model, [form], tokenizer=made) for form in forms] == [expected] * len(forms)
    both = [{"messages": turns, "text": "the text"}]
    assert evaluate(model, both, tokenizer=made, field="messages") == expected
    by_text = evaluate(model, both, tokenizer=made)
    assert by_text.bytes < len("the text") and "--field messages" in by_text.notices[0]
    by_text = evaluate(model, [{"conversations": shared, "text": "the text"}], tokenizer=made)
    assert "--field conversations" in by_text.notices[0]


def test_a_system_prompt_and_tools_beside_the_turns_reach_the_template():
    made = chat_tokenizer(template="{{ tools[0].name }}" + TEMPLATE)
    turns, system = chat("a", "b")["messages"], {"role": "system", "content": "be small"}
    expected = encoded({"messages": [system, *turns], "tools": [{"name": "add"}]}, made)
    assert expected.text.startswith(b"add<|turn|>system\nbe small")
    for given in (turns, [system, *turns]):
        record = {"conversations": given, "system": "be small", "tools": '[{"name": "add"}]'}
        found = encoded(record, made)
        assert found.text == expected.text and np.array_equal(found.is_target, expected.is_target)


def test_an_unusual_role_is_noted_once():
    turns = [{"role": role, "content": "the loss"} for role in ("user", "bot", " Assistant")]
    report = evaluate(tiny(), [{"messages": turns}] * 2, tokenizer=chat_tokenizer())
    assert report.bytes == 2 * len("the loss")
    assert sum("has the role 'bot'" in notice for notice in report.notices) == 1


def test_an_answer_inside_a_prompt_is_not_scored():
    turns = CHAT["messages"]
    record = {"prompt": turns[:3], "completion": turns[3:]}
    assert scored_runs(record, chat_tokenizer()) == ANSWERS[1:]


def test_max_tokens_counts_answers_and_the_page_shows_them_after_a_long_prompt():
    records = [chat("a question alone"), *[chat("QX" * 500, "ZZ")] * 6]
    report = evaluate(tiny(), records, tokenizer=chat_tokenizer(), max_tokens=13)
    assert (report.tokens, report.documents) == (13, 5)
    assert any("texts[0] has no turn of the assistant" in notice for notice in report.notices)
    page = report.to_html()
    assert "only the answers are scored" in page and page.count('nats">Z<') == 9


@pytest.mark.parametrize(
    ("record", "made", "words"),
    [
        (CHAT, tokenizer, "the model has no chat template. Use an instruction-tuned"),
        (
            CHAT,
            lambda: chat_tokenizer(template="{{ raise_exception('No system role') }}"),
            "template of the model fails on texts[0]: No system role.",
        ),
        (CHAT, lambda: transformers.ByT5Tokenizer(chat_template=TEMPLATE), "Use a fast tokenizer"),
        ({"messages": "hello"}, chat_tokenizer, "holds 'hello' in place of a chat's turns"),
        ({"prompt": "a", "completion": None}, chat_tokenizer, "holds None in place of"),
        ({"messages": [{"content": "a"}]}, chat_tokenizer, "Message 1 of texts[0] is"),
        (chat("a", [{"type": "image"}]), chat_tokenizer, "content that is all text"),
        (chat("a", "\ud83d"), chat_tokenizer, "half of a surrogate pair"),
        (CHAT | {"tools": "add, sum"}, chat_tokenizer, "The tools of texts[0] are not JSON"),
        ({"messages": []}, chat_tokenizer, "has no turn of the assistant"),
    ],
)
def test_bad_chats(record, made, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        evaluate(tiny(), [record], tokenizer=made())
