"""How far apart two sets of tensors are, and weights on which a bug cannot hide."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from twingpt.config import ModelConfig
from twingpt.parameters import Tensors, parameters

TOLERANCE = 1e-4
# A key bias's true gradient is zero, so what is left of it is rounding, which never agrees.
FLOOR = 1e-2


def enlarged_weights(config: ModelConfig, seed: int = 0) -> Tensors:
    """At init, attention is near uniform, gains are 1 and biases 0, and each of those hides a bug.

    Here attention is sharp, and the embeddings are small enough for a norm's epsilon to matter.
    """
    rng, weights = np.random.default_rng(seed), {}
    for parameter in parameters(config):
        values = rng.standard_normal(parameter.shape, np.float32)
        if parameter.kind == "gain":
            values = 1 + 0.2 * values
        elif parameter.kind in ("bias", "shift"):
            values *= 0.1
        elif parameter.kind == "embedding":
            values *= 0.05
        else:
            sharper = 1.3 if parameter.name.split(".")[-2] in ("query", "key") else 1.0
            values *= sharper / math.sqrt(parameter.fan_in)
        weights[parameter.name] = values
    return weights


def relative_error(
    found: NDArray[np.float32], reference: NDArray[np.float32], floor: float = 0.0
) -> float:
    """The norm of the difference over the norm of the reference; infinite for a NaN."""
    error = norm(found - reference) / max(norm(reference), floor, 1e-30)
    return error if math.isfinite(error) else math.inf


def relative_errors(
    found: Mapping[str, NDArray[np.float32]], reference: Mapping[str, NDArray[np.float32]]
) -> dict[str, float]:
    """Tensor by tensor, with a floor under the divisor that is tied to the norm of them all."""
    total = math.hypot(*map(norm, reference.values()))
    floor = FLOOR * total / math.sqrt(len(reference))
    return {name: relative_error(found[name], tensor, floor) for name, tensor in reference.items()}


def norm(tensor: NDArray[np.float32]) -> float:
    return math.sqrt(np.square(tensor).sum(dtype=np.float64))
