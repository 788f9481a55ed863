"""How a tensor's initial scale and learning rate follow its role and its shape.

These are the rules of `model.init = "scaled"` and `optimizer.scaled`. They keep the size of each
layer's output, and of a step's change to it, the same at every width, as muP does (arXiv
2203.03466). The forward pass has no multiplier, so the model exports like any other.
"""

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from twingpt.config.model import ModelConfig

GPT2_STD, QK_BIAS = 0.02, 2.0
Kind = Literal["embedding", "matrix", "residual_matrix", "head", "bias", "gain", "shift"]
Role = Literal["embedding", "head", "matrix", "vector"]


class Scale(NamedTuple):
    """The rates are multiples of `optimizer.lr`."""

    std: float
    """Of the initial values."""
    adam_lr: float
    muon_lr: float


def scale_of(role: Role, width: int) -> Scale:
    """For a tensor that reads `width` channels. A tied embedding has the head's role.

    The entries of Adam's update line up with the input, so their effects add up as the width.
    Muon's update is orthogonal, so its effect grows only as the root of that.
    """
    root = math.sqrt(width)
    match role:
        case "embedding":
            return Scale(0.1, 4.0, 4.0)
        case "head":
            return Scale(1 / width, 96 / width, 32 / root)
        case "matrix":
            return Scale(0.5 / root, 32 / width, 5.5 / root)
        case "vector":
            return Scale(0.0, 1.0, 1.0)


def initial_bias(config: "ModelConfig", layer: str) -> float:
    """The value of a bias that is not drawn, in a layer such as `blocks.0.attention.key`.

    Equal queries and keys score highest where RoPE has turned them apart least. So each head starts
    out attending to the nearest tokens, which it would otherwise have to learn.
    """
    applies = config.init == "scaled" and config.positions == "rope" and config.qk_norm
    return QK_BIAS if applies and layer.rpartition(".")[2] in ("query", "key") else 0.0


def initial_std(config: "ModelConfig", kind: Kind, fan_in: int) -> float:
    """The standard deviation of a tensor's initial values, under any of the inits."""
    root = math.sqrt(fan_in)
    match kind, config.embedding_init if kind == "embedding" else config.init:
        case "residual_matrix", _ if config.zero_outputs:
            return 0.0
        case ("gain" | "shift", _) | ("bias", "gpt2" | "flax" | "scaled"):
            return 0.0
        case "embedding", "torch":
            return 1.0
        case _, "torch":
            return 1 / root / math.sqrt(3)  # Uniform within 1 / sqrt(fan_in).
        case _, "flax":
            return 1 / root
        case "embedding", "scaled":
            return scale_of("head" if config.tied else "embedding", fan_in).std
        case _, "scaled":
            return scale_of("head" if kind == "head" else "matrix", fan_in).std
        case "residual_matrix", _:
            return GPT2_STD / math.sqrt(2 * config.layers)
    return GPT2_STD
