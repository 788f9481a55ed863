"""Next-token logits from a preallocated key-value cache."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jax_gpt.attention import LayerCache
from jax_gpt.sharding import fetch
from jax_gpt.state import Arrays, Plan, Weights
from twingpt.backend import Floats, Ids


class JaxDecoder:
    def __init__(self, plan: Plan, weights: Weights, capacity: int) -> None:
        self.plan, self.weights, self.capacity = plan, weights, capacity
        self.cache: list[LayerCache] = []

    def prefill(self, tokens: Ids, lengths: Ids) -> Floats:
        with self.plan.runtime.matmuls():
            logits, self.cache = prefill(
                self.plan, self.capacity, self.weights.arrays, tokens, lengths
            )
        return fetch(logits)

    def step(self, tokens: Ids, positions: Ids) -> Floats:
        with self.plan.runtime.matmuls():
            logits, self.cache = step(self.plan, self.weights.arrays, self.cache, tokens, positions)
        return fetch(logits)


@partial(jax.jit, static_argnames=("plan", "capacity"))
def prefill(
    plan: Plan, capacity: int, weights: Arrays, tokens: Array, lengths: Array
) -> tuple[Array, list[LayerCache]]:
    model, config = plan.module(weights), plan.config

    def zeros(dim: int) -> Array:
        return jnp.zeros((len(tokens), config.kv_heads, capacity, dim), plan.runtime.dtype)

    cache = [LayerCache(zeros(config.head_dim), zeros(config.value_dim)) for _ in model.blocks]
    last = model.hidden(tokens, cache)[jnp.arange(len(tokens)), lengths - 1]
    return model.output_head()(last), cache


@partial(jax.jit, static_argnames="plan", donate_argnames="cache")
def step(
    plan: Plan, weights: Arrays, cache: list[LayerCache], tokens: Array, positions: Array
) -> tuple[Array, list[LayerCache]]:
    model = plan.module(weights)
    hidden = model.hidden(tokens[:, None], cache, positions[:, None])
    return model.output_head()(hidden[:, 0]), cache
