"""The model as a hashable plan and plain arrays, as `jax.jit` wants them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import Array

from jax_gpt import kernels
from jax_gpt.device import Runtime
from jax_gpt.model import GPT
from jax_gpt.network import Network, widened
from jax_gpt.sharding import World, fetch
from twingpt.backend.naming import Outline
from twingpt.backend.parameters import Tensors
from twingpt.config import ModelConfig
from twingpt.usercode.code import Program

Arrays = dict[str, Array]
"""By canonical name, but as Flax holds them: kernels are [in, out]."""


@dataclass(frozen=True)
class Plan:
    """Equal plans share their compiled functions."""

    config: ModelConfig
    runtime: Runtime
    world: World
    network: Network
    own_optimizer: Program | None = None
    own_loss: Program | None = None

    @property
    def outline(self) -> Outline:
        return self.network.outline

    @property
    def file(self) -> str:
        return self.own_loss.file if self.own_loss else self.network.inventory.file

    def module(self, arrays: Arrays, key: Array | None = None, *, fused_qkv: bool = True) -> GPT:
        """`network.module`, with the backend's kernels in it. It is a GPT where `outline.fused`."""
        model: GPT = self.network.module(arrays, key)
        if not self.outline.standalone:
            runtime = self.runtime
            kernels.install(model, fused_qkv and runtime.fused_qkv, runtime.platform == "cpu")
        return model

    def put(self, tensors: Tensors) -> Arrays:
        return {name: self.world.put(self.outline.turned(name, x)) for name, x in tensors.items()}

    def fetch(self, arrays: Arrays) -> Tensors:
        return {
            name: np.asarray(self.outline.turned(name, widened(fetch(array))), order="C")
            for name, array in arrays.items()
        }


class Step(NamedTuple):
    """What an update rule is given."""

    weights: Arrays
    gradients: Arrays
    """Of the trained weights, unscaled and clipped."""
    lr: Array
    loss: Array
    finite: Array
    updates: Array
    """How many were made, with this one unless it is skipped."""
