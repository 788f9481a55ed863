"""LayerNorm and RMSNorm for a CPU, with a backward pass that keeps one array.

Flax's own keep several, which XLA writes out in full, and sum over shapes that it is slow on.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float


class LayerNorm(nnx.LayerNorm):
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if mask is not None or not _suits(self, x):
            return jnp.asarray(super().__call__(x, mask=mask))
        normed = _normed(self, x, centres=True)
        return (normed if self.bias is None else normed + self.bias[...]).reshape(x.shape)


class RMSNorm(nnx.RMSNorm):
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        if mask is not None or not _suits(self, x):
            return jnp.asarray(super().__call__(x, mask))
        return _normed(self, x, centres=False).reshape(x.shape)


# By the stock methods, which a user's file may replace later.
FASTER = {nnx.LayerNorm.__call__: LayerNorm, nnx.RMSNorm.__call__: RMSNorm}


def _suits(norm: LayerNorm | RMSNorm, x: Array) -> bool:
    """Whether it acts on the last axis, with a gain, and Flax would compute it in fp32."""
    return (
        (norm.reduction_axes, norm.feature_axes, norm.axis_name, norm.dtype) == (-1, -1, None, None)
        and norm.promote_dtype is nnx.nn.dtypes.promote_dtype
        and norm.scale is not None
        and jnp.result_type(x, norm.scale[...]) == jnp.float32
    )


def _normed(norm: LayerNorm | RMSNorm, x: Array, centres: bool) -> Float[Array, "rows width"]:
    assert norm.scale is not None
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    normed: Array = _standardised(centres, norm.epsilon, rows) * norm.scale[...]
    return normed


def _forward(centres: bool, eps: float, x: Array) -> tuple[Array, Any]:
    x = x - x.mean(1, keepdims=True) if centres else x
    factor = jax.lax.rsqrt(jnp.square(x).mean(1, keepdims=True) + eps)
    return (y := x * factor), (y, factor)


def _backward(centres: bool, _eps: float, saved: Any, d_y: Array) -> tuple[Array]:
    y, factor = saved
    along = y * (d_y * y).mean(1, keepdims=True)
    return (factor * (d_y - along - (d_y.mean(1, keepdims=True) if centres else 0)),)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _standardised(centres: bool, eps: float, x: Float[Array, "rows width"]) -> Array:
    return _forward(centres, eps, x)[0]


_standardised.defvjp(_forward, _backward)
