"""Matrix products that stay on XLA's fast route on a CPU.

Its quick kernels want the left matrix as it lies in memory. Autodiff's gradient for the right
matrix transposes the left one, and so falls to other kernels, which are slower and know no bf16.
That makes it worth transposing first, except in fp32 on Intel's processors.
"""

import math
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from twingpt.system import machine

TRANSPOSE_FIRST = "Intel" not in machine.processor()
PLAIN, INNER, TRANSPOSED = "...mk,...kn->...mn", "...mk,...nk->...mn", "...km,...kn->...mn"
"""`a @ b`, `a @ b.mT` and `a.mT @ b`. An explicit transpose would cost the bf16 kernel."""
_STOCK_CALL = nnx.Linear.__call__  # Before a user's file can have replaced it.


def wide_product(a: Array, b: Array, form: str = PLAIN) -> Array:
    """With its result in fp32, for which alone XLA uses a CPU's bf16 instructions."""
    wide = partial(jnp.einsum, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))

    def on_cpu(a: Array, b: Array) -> Array:
        half = a.dtype == jnp.bfloat16
        turns = form == TRANSPOSED and (half or TRANSPOSE_FIRST)
        result = wide(PLAIN, _turned(a), b) if turns else wide(form, a, b)
        # This changes no bit. It keeps XLA from folding a later transpose into the product after
        # it has chosen the bf16 kernel, which would fail with "Unsupported element type".
        return jax.lax.reduce_precision(result, 8, 23) if half else result

    result: Array = jax.lax.platform_dependent(a, b, cpu=on_cpu, default=partial(wide, form))
    return result


def product(a: Array, b: Array, form: str = PLAIN) -> Array:
    """With its result in the inputs' type."""
    result: Array = jax.lax.platform_dependent(
        a,
        b,
        cpu=lambda a, b: wide_product(a, b, form).astype(a.dtype),
        default=partial(jnp.einsum, form),
    )
    return result


def _turned(x: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch columns rows"]:
    """`x.mT`, in a form that XLA does not fold back into the product."""
    *batch, rows, columns = x.shape
    tiles = jax.lax.optimization_barrier(x).reshape(*batch, rows, -1, math.gcd(columns, 16))
    turned: Array = jax.lax.optimization_barrier(jnp.moveaxis(tiles, -3, -1))
    return turned.reshape(*batch, columns, rows)


@jax.custom_vjp
def _linear(x: Float[Array, "rows inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    return product(x, kernel)


def _backward(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return product(d_y, kernel, INNER), product(x, d_y, TRANSPOSED)


_linear.defvjp(lambda x, kernel: (product(x, kernel), (x, kernel)), _backward)


def linear(x: Float[Array, "*batch inputs"], kernel: Array, *_: Any, **__: Any) -> Array:
    """In the place of `dot_general`, for `nnx.Linear`."""
    return _linear(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


class Linear(nnx.Linear):
    """It adds its bias in fp32. On a CPU, XLA is slow to sum the gradient in half precision."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        assert self.bias is not None
        y = linear(*self.promote_dtype((inputs, self.kernel[...]), dtype=self.dtype))
        rows = y.reshape(-1, y.shape[-1]).astype(jnp.float32) + self.bias[...]
        return rows.astype(y.dtype).reshape(y.shape)


def is_plain(module: object) -> bool:
    """Whether it is a stock `nnx.Linear`, which a plain product can stand for."""
    return (
        isinstance(module, nnx.Linear)
        and type(module) in (nnx.Linear, Linear)
        and nnx.Linear.__call__ is _STOCK_CALL
        and module.dot_general in (jax.lax.dot_general, linear)
        and module.promote_dtype is nnx.nn.dtypes.promote_dtype
        and module.precision is None
        and module.preferred_element_type is None
    )


def project_together(x: Float[Array, "batch time width"], *linears: nnx.Linear) -> list[Array]:
    """Several projections of one input as one product."""
    dtype = linears[0].dtype
    kernel = jnp.concatenate([one.kernel[...].astype(dtype) for one in linears], 1)
    joined = linear(x.astype(dtype), kernel)
    if biases := [one.bias[...].astype(dtype) for one in linears if one.bias is not None]:
        joined += jnp.concatenate(biases)
    return jnp.split(joined, list(accumulate(one.out_features for one in linears[:-1])), -1)
