"""A model's parameters without any framework: canonical names, shapes, counts, initial values.

Matrices are [out, in], queries, keys and values are apart, and a tied table appears once.
"""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twingpt.config import Kind, ModelConfig, scaling
from twingpt.config.sizes import count as count
from twingpt.config.sizes import count_by_part as count_by_part
from twingpt.system.errors import MismatchError

Tensors = dict[str, NDArray[np.float32]]
# The standard deviation of a unit normal cut off at -2 and 2.
_TRUNCATED_STD = 0.87962566103423978


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    kind: Kind
    fan_in: int


def parameters(config: ModelConfig) -> list[Parameter]:
    """Every tensor of the model, in the order of the forward pass."""
    width = config.width

    def linear(
        name: str, inputs: int, outputs: int, bias: bool, kind: Kind = "matrix"
    ) -> Iterator[Parameter]:
        yield Parameter(f"{name}.weight", (outputs, inputs), kind, inputs)
        if bias:
            yield Parameter(f"{name}.bias", (outputs,), "bias", inputs)

    def norm(name: str, present: bool) -> Iterator[Parameter]:
        if present:
            yield Parameter(f"{name}.weight", (width,), "gain", width)
        if present and config.norm_bias:
            yield Parameter(f"{name}.bias", (width,), "shift", width)

    found = [Parameter("token_embedding.weight", (config.vocab_size, width), "embedding", width)]
    if config.positions == "learned":
        found += [
            Parameter("position_embedding.weight", (config.context, width), "embedding", width)
        ]
    for layer in range(config.layers):
        attention, mlp = f"blocks.{layer}.attention", f"blocks.{layer}.mlp"
        found += norm(f"{attention}_norm", config.block_norms)
        for name, size in (
            ("query", config.heads * config.head_dim),
            ("key", config.kv_heads * config.head_dim),
            ("value", config.kv_heads * config.value_dim),
        ):
            found += linear(f"{attention}.{name}", width, size, config.qkv_bias)
        for name in ("query_norm", "key_norm") if config.qk_norm_gain else ():
            size = config.head_dim
            found.append(Parameter(f"{attention}.{name}.weight", (size,), "gain", size))
        if config.attention_output:
            mixed = config.heads * config.value_dim
            found += linear(
                f"{attention}.output", mixed, width, config.attention_output_bias, "residual_matrix"
            )
        if config.mlp != "none":
            found += norm(f"{mlp}_norm", config.block_norms)
            for name in ("gate", "up") if config.mlp == "swiglu" else ("up",):
                found += linear(f"{mlp}.{name}", width, config.mlp_width, config.mlp_bias)
            found += linear(
                f"{mlp}.down", config.mlp_width, width, config.mlp_bias, "residual_matrix"
            )
    found += norm("final_norm", config.final_norm)
    if not config.tied:
        found += linear("head", width, config.vocab_size, config.head_bias, "head")
    return found


def shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {parameter.name: parameter.shape for parameter in parameters(config)}


def forward_flops(config: ModelConfig, window: int) -> float:
    """A token's, as PaLM and llm.c count them: matrices, and attention over the whole window."""
    parts = count_by_part(config)
    matrices = parts["attention"] + parts["mlp"] + config.vocab_size * config.width
    attention = config.layers * config.heads * (config.head_dim + config.value_dim) * window
    return 2.0 * (matrices + attention)


def require_shapes(
    tensors: Mapping[str, NDArray[Any]], expected: Mapping[str, tuple[int, ...]], origin: str
) -> None:
    """Refuse a missing, extra or misshapen tensor by name: lenient loading keeps random weights."""
    faults = [f"{name} is missing" for name in expected if name not in tensors]
    for name, tensor in tensors.items():
        if name not in expected:
            faults.append(f"{name} is not part of this model")
        elif tensor.shape != expected[name]:
            faults.append(f"{name} has shape {list(tensor.shape)}, not {list(expected[name])}")
    if faults:
        more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise MismatchError(
            f"{origin} does not fit its config: {'; '.join(faults[:4])}{more}.", len(faults)
        )


def initial_weights(config: ModelConfig, seed: int) -> Tensors:
    """Drawn once, here, so that both backends start from the same numbers.

    Each tensor has a stream of its own: two configs share the values of the tensors they share.
    """
    return {
        parameter.name: _draw(
            config, parameter, np.random.default_rng([seed, zlib.crc32(parameter.name.encode())])
        )
        for parameter in parameters(config)
    }


def built_in_weights(config: ModelConfig, weights: Tensors | None, seed: int) -> Tensors:
    """`weights` once they are seen to fit, or else the initial ones."""
    if weights is None:
        return initial_weights(config, seed)
    require_shapes(weights, shapes(config), "The model")
    return weights


def initial_std(config: ModelConfig, parameter: Parameter) -> float:
    return scaling.initial_std(config, parameter.kind, parameter.fan_in)


def _draw(
    config: ModelConfig, parameter: Parameter, rng: np.random.Generator
) -> NDArray[np.float32]:
    shape, std = parameter.shape, initial_std(config, parameter)
    if not std:
        bias = scaling.initial_bias(config, parameter.name.removesuffix(".bias"))
        return np.full(shape, 1.0 if parameter.kind == "gain" else bias, np.float32)
    family = "normal" if parameter.kind == "embedding" else config.init
    if family == "torch":
        values = (rng.random(shape, np.float32) - np.float32(0.5)) * np.float32(math.sqrt(12))
    else:
        values = rng.standard_normal(shape, np.float32)
    if family == "flax":
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(int(outside.sum()), np.float32)
        std /= _TRUNCATED_STD
    values *= np.float32(std)
    return values
