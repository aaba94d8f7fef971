"""Writes a tiny Llama and its tokenizer as a GGUF file, as llama.cpp's converter would."""

import json

import gguf


def write_gguf(path, model, tokenizer, kind="F32", rope_base=10_000.0, **splitting):
    config, writer = model.config, gguf.GGUFWriter(path, "llama", **splitting)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope_base)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        weight = tensor.numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            halves = weight.reshape(config.num_attention_heads, 2, -1, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quants.quantize(weight, stored)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer, classes):
    described, added = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.get_added_vocab()
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [
        "BYTE" if t.startswith("<0x") else "CONTROL" if t in added else "NORMAL" for t in tokens
    ]
    padding = [f"[PAD{k}]" for k in range(len(tokens), classes)]
    writer.add_token_list(tokens + padding)
    writer.add_token_types([gguf.TokenType[kind] for kind in kinds + ["UNUSED"] * len(padding)])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(tokenizer.bos_token is not None)
    if described["model"]["byte_fallback"]:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(k) for k in range(classes)])
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_merges(list(map(" ".join, described["model"]["merges"])))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
