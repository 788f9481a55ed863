"""Causal attention where no fused kernel applies, with a backward pass that keeps only the weights.

Each block of queries meets only the keys that it may see. That skips the masked half of the
scores, and all that lie outside a sliding window.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jax_gpt import attention
from jax_gpt.kernels.matmul import INNER, TRANSPOSED, product, wide_product
from twingpt.backend.windows import spans


def attend_in_blocks(
    q: Float[Array, "batch time heads head_dim"],
    k: Float[Array, "batch time kv_heads head_dim"],
    v: Float[Array, "batch time kv_heads value_dim"],
    rate: float,
    key: Array | None,
    bias: Float[Array, "1 #heads time time"] | None = None,
    window: int = 0,
) -> Float[Array, "batch time heads value_dim"]:
    # A user's change may add keys, or leave the three in different types.
    usual = q.shape[1] == k.shape[1] and q.dtype == k.dtype == v.dtype
    if (rate and key is not None) or bias is not None or not usual:
        return attention.attend(q, k, v, rate, key, bias, window)
    (batch, time, heads, head_dim), kv_heads = q.shape, k.shape[2]

    def fold(x: Array) -> Array:
        """A group's queries at each time become rows that follow each other, and share keys."""
        x = x.reshape(batch, time, kv_heads, -1, x.shape[-1]).swapaxes(1, 2)
        return x.reshape(batch * kv_heads, -1, x.shape[-1])

    mixed = _attend(window, fold(q * head_dim**-0.5), fold(k), fold(v))
    return mixed.reshape(batch, kv_heads, time, -1).swapaxes(1, 2).reshape(batch, time, heads, -1)


def _blocks(rows: int, time: int, window: int) -> list[tuple[slice, slice]]:
    """Each block's rows of queries, and its keys."""
    groups = rows // time
    return [
        (slice(start * groups, end * groups), slice(first, end))
        for first, start, end in spans(time, window)
    ]


def _forward(window: int, q: Array, k: Array, v: Array) -> tuple[Array, Any]:
    """The softmax's division moves to the output, which is far smaller than the weights."""
    times, weights, sums, mixed = jnp.arange(q.shape[1]) // (q.shape[1] // k.shape[1]), [], [], []
    for rows, keys in _blocks(q.shape[1], k.shape[1], window):
        scores = wide_product(q[:, rows], k[:, keys], INNER)
        back = times[rows, None] - jnp.arange(keys.start, keys.stop)
        scores = jnp.where((back >= 0) & (back < window) if window else back >= 0, scores, -jnp.inf)
        weights.append(jnp.exp(scores - scores.max(-1, keepdims=True)).astype(v.dtype))
        sums.append(weights[-1].sum(-1, jnp.float32, keepdims=True))
        mixed.append(wide_product(weights[-1], v[:, keys]))
    total = jnp.concatenate(sums, 1)
    output = (jnp.concatenate(mixed, 1) / total).astype(v.dtype)
    return output, (q, k, v, weights, total, output)


def _backward(window: int, saved: Any, d_output: Array) -> tuple[Array, Array, Array]:
    q, k, v, weights, total, output = saved
    d_output = (d_output / total).astype(v.dtype)
    # The softmax's gradient subtracts each row's weighted mean, which is this cheaper sum.
    means = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)
    # Without this dependence on the gradient, which a barrier does not give on a CPU, XLA keeps
    # the forward pass's overlapping slices of the keys and values until now.
    zero = (0 * means[0, 0, 0]).astype(v.dtype)
    k, v = k + zero, v + zero
    # These two are summed transposed, since the queries are cheaper to transpose than the weights.
    d_q, (d_k, d_v) = [], (jnp.zeros(x.mT.shape, jnp.float32) for x in (k, v))
    for (rows, keys), weight in zip(_blocks(q.shape[1], k.shape[1], window), weights, strict=True):
        d_weight = wide_product(d_output[:, rows], v[:, keys], INNER)
        d_scores = (weight * (d_weight - means[:, rows])).astype(q.dtype)
        d_q.append(product(d_scores, k[:, keys]))
        d_k = _added(d_k, keys, wide_product(q[:, rows], d_scores, TRANSPOSED))
        d_v = _added(d_v, keys, wide_product(d_output[:, rows], weight, TRANSPOSED))
    return jnp.concatenate(d_q, 1), d_k.astype(k.dtype).mT, d_v.astype(v.dtype).mT


def _added(total: Array, keys: slice, part: Array) -> Array:
    """In place. A sum of padded parts would be fused into one slow loop."""
    return jax.lax.dynamic_update_slice_in_dim(total, total[:, :, keys] + part, keys.start, 2)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    window: int,
    q: Float[Array, "n rows head_dim"],
    k: Float[Array, "n time head_dim"],
    v: Float[Array, "n time value_dim"],
) -> Float[Array, "n rows value_dim"]:
    return _forward(window, q, k, v)[0]


_attend.defvjp(_forward, _backward)
