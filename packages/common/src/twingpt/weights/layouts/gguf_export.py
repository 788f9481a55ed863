"""Writing GGUF, the one file that llama.cpp runs, as its gpt2, llama, qwen2 or qwen3."""

import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from twingpt.backend.parameters import Tensors
from twingpt.config import ModelConfig
from twingpt.system.console import note
from twingpt.system.errors import UserError
from twingpt.weights.layouts.gguf_tokenizer import add_tokenizer
from twingpt.weights.layouts.huggingface import QKV
from twingpt.weights.layouts.layout import Export, Table, Target
from twingpt.weights.layouts.scratch_llama import neighbour_pairs
from twingpt.weights.mapping import Array, Form, NameMap, Rule
from twingpt.weights.refit import gpt2_block, is_llama_like, llama_block

GGUF_FILE = "model.gguf"
DTYPES = {
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
VERSION_KEY = "twingpt.format_version"
ROPE_DIVISORS = "rope_freqs.weight"
SAMPLERS = "penalties;dry;temperature;top_k;top_p;min_p;typ_p;top_n_sigma;xtc"
"""In transformers' order. llama.cpp would cut the tail before it applies the temperature."""
SAMPLING = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    # These change no choice of a token.
    *("max_length", "max_new_tokens", "use_cache", "cache_implementation", "compile_config"),
    *("length_penalty", "early_stopping", "num_return_sequences", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "chat_format", "max_window_size"),
}
OFF_AT_ONE = ("typical_p", "num_beams", "num_beam_groups", "encoder_repetition_penalty")
"""The others are off at 0."""
SHARED_RULES = [
    Rule("token_embd", "token_embedding"),
    Rule("position_embd", "position_embedding"),
    Rule("blk.#.attn_norm", "blocks.#.attention_norm"),
    Rule("blk.#.attn_q_norm", "blocks.#.attention.query_norm"),
    Rule("blk.#.attn_k_norm", "blocks.#.attention.key_norm"),
    Rule("blk.#.attn_output", "blocks.#.attention.output"),
    Rule("blk.#.ffn_norm", "blocks.#.mlp_norm"),
    Rule("blk.#.ffn_gate", "blocks.#.mlp.gate"),
    Rule("blk.#.ffn_up", "blocks.#.mlp.up"),
    Rule("blk.#.ffn_down", "blocks.#.mlp.down"),
    Rule("output_norm", "final_norm"),
    Rule("output", "head"),
]


def target(config: ModelConfig) -> Target:
    title = f"llama.cpp's {architecture(config)}"
    return Target(title, _demands, _write, needs_tokenizer=True, read_back=_read_back)


def architecture(config: ModelConfig) -> str:
    if not is_llama_like(config):
        return "gpt2"
    if config.qk_norm:
        return "qwen3"
    # Its llama takes any biases, any head size and RoPE scaling, and its qwen2 takes none of them.
    biases = config.qkv_bias, config.attention_output_bias, config.mlp_bias
    plain = config.heads * config.head_dim == config.width and config.rope_factor == 1
    return "qwen2" if plain and biases == (True, False, False) else "llama"


def is_own(file: Path) -> bool:
    """Whether twingpt wrote it. The mark is its second key."""
    with file.open("rb") as start:
        return VERSION_KEY.encode() in start.read(128)


def _demands(config: ModelConfig) -> Table:
    blocks = {"layers": min(max(config.layers, 1), 512)}
    if not is_llama_like(config):
        return blocks | gpt2_block(config) | {"mlp": "gelu_tanh", "qkv_bias": True}
    if not config.qk_norm:
        return blocks | llama_block(config)
    # Its qwen3 has read biases of queries, keys and values since April 2026 (llama.cpp#21245).
    biases = dict.fromkeys(("attention_output_bias", "mlp_bias"), False)
    qwen3 = {"qk_norm": True, "qk_norm_gain": True, "rope_factor": 1.0}
    return blocks | llama_block(config) | biases | qwen3


def _rules(config: ModelConfig) -> list[Rule]:
    if (kind := architecture(config)) == "gpt2":
        return [*SHARED_RULES, Rule("blk.#.attn_qkv", QKV)]
    pairs = neighbour_pairs(config.head_dim)  # Its llama rotates neighbours; its Qwens, halves.
    rotated = Form(("weight", pairs), ("bias", pairs)) if kind == "llama" else Form()
    return [
        *SHARED_RULES,
        Rule("blk.#.attn_q", QKV[0], rotated),
        Rule("blk.#.attn_k", QKV[1], rotated),
        Rule("blk.#.attn_v", QKV[2]),
    ]


NAMES = NameMap(_rules, buffers=ROPE_DIVISORS)


def _write(folder: Path, model: Export) -> None:
    assert model.tokenizer  # The target needs one.
    config, (wanted, file_type) = model.config, DTYPES[model.dtype]
    writer = gguf.GGUFWriter(folder / GGUF_FILE, architecture(config))
    writer.add_uint32(VERSION_KEY, 1)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_description(model.card)
    _add_sizes(writer, config)
    add_tokenizer(writer, model.tokenizer, config.vocab_size)
    _add_sampling(writer, model.tokenizer.specials.model.sampling, config.context)
    tensors, uneven = NAMES.write(config, model.weights), 0
    if config.rope_factor > 1:
        tensors[ROPE_DIVISORS] = _rope_divisors(config)
    for name, tensor in tensors.items():
        # llama.cpp wants vectors and position embeddings in f32.
        kind = wanted if tensor.ndim == 2 and not name.startswith("position") else Type.F32
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind, uneven = Type.F16, uneven + 1
        writer.add_tensor(name, _stored(name, tensor, kind), raw_dtype=kind)
    if uneven:
        note(f"{uneven} matrices are written in f16: q8_0 needs rows of a multiple of 32 numbers.")
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_sizes(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    if not is_llama_like(config):
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.value_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def _add_sampling(writer: gguf.GGUFWriter, own: Table, context: int) -> None:
    """The model's own settings, and transformers' defaults: those of llama.cpp would sample."""
    own = {key: value for key, value in own.items() if value is not None}
    for key in sorted(own.keys() - SAMPLING):
        if own[key] != 1 if key in OFF_AT_ONE else own[key]:
            raise UserError(
                f"The model generates with {key}={own[key]!r}, which GGUF cannot hold. Remove it "
                "from the generation_config.json of an export to hf, and convert that."
            )
    samples = own.get("do_sample", False)
    writer.add_sampling_sequence(SAMPLERS)
    writer.add_sampling_temp(own.get("temperature", 1.0) if samples else 0.0)
    writer.add_sampling_top_k(own.get("top_k", 50 if samples else 0))
    writer.add_sampling_top_p(own.get("top_p", 1.0))
    writer.add_sampling_min_p(own.get("min_p", 0.0))
    if (penalty := own.get("repetition_penalty", 1)) != 1:
        writer.add_sampling_penalty_repeat(penalty)
        writer.add_sampling_penalty_last_n(context)  # It would look at only 64 tokens.


def _rope_divisors(config: ModelConfig) -> Array:
    """llama.cpp takes Llama 3's scaling as the number by which each frequency is divided."""
    frequencies = config.rope_base ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    turns = frequencies * config.rope_original_context / math.tau
    limits = config.rope_low_freq_factor, config.rope_high_freq_factor
    divisors: Array = 1 / np.interp(turns, limits, (1 / config.rope_factor, 1))
    return divisors.astype(np.float32)


def _stored(name: str, tensor: Array, kind: Type) -> Array:
    if kind != Type.F32 and np.abs(tensor).max() > np.finfo(np.float16).max:
        raise UserError(f"{name} has values that are too large for f16. Use --dtype f32.")
    return np.ascontiguousarray(gguf.quantize(tensor, kind))


def _read_back(folder: Path, config: ModelConfig) -> Tensors:
    tensors = {
        tensor.name: gguf.dequantize(np.array(tensor.data), tensor.tensor_type)
        for tensor in gguf.GGUFReader(folder / GGUF_FILE).tensors
    }
    return NAMES.read(config, tensors, GGUF_FILE)
