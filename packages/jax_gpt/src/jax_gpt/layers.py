"""Norms, the MLP, the head and rotary positions."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from twingpt.config import Kind, ModelConfig, initial_bias, initial_std

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "swiglu": jax.nn.silu,
}


class Builder:
    """What a new model takes from the run that builds it. Outside a run, that is nothing."""

    dtype: DTypeLike = jnp.float32
    cudnn = recompute = False
    residual_dtype: DTypeLike | None = None

    def made(self, layer: nnx.Linear) -> None:
        """Called with each new layer of `make_linear`."""

    def initialise(self, gpt: nnx.Module) -> None:
        """Called once the model has drawn its own weights."""


BUILDER = ContextVar("builder", default=Builder())  # noqa: B039


def make_linear(
    config: ModelConfig,
    dtype: DTypeLike,
    rngs: nnx.Rngs,
    inputs: int,
    outputs: int,
    bias: bool,
    kind: Kind = "matrix",
    name: str = "",
) -> nnx.Linear:
    """With the config's init, from JAX's generator. twingpt's own runs load NumPy's draws."""

    def uniform(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jax.random.uniform(key, shape, dtype, -(inputs**-0.5), inputs**-0.5)

    std = initial_std(config, kind, inputs)
    kernels: dict[str, Callable[..., Array]] = {
        "torch": uniform,
        "flax": nnx.initializers.lecun_normal(),
    }
    zeros, constant = nnx.initializers.zeros, nnx.initializers.constant(initial_bias(config, name))
    layer = nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        dtype=dtype,
        kernel_init=kernels.get(config.init, nnx.initializers.normal(std)) if std else zeros,
        bias_init=uniform if config.init == "torch" else constant,
        rngs=rngs,
    )
    BUILDER.get().made(layer)
    return layer


def make_embedding(config: ModelConfig, rows: int, rngs: nnx.Rngs) -> nnx.Embed:
    std = initial_std(config, "embedding", config.width)
    return nnx.Embed(rows, config.width, embedding_init=nnx.initializers.normal(std), rngs=rngs)


def make_norm(config: ModelConfig, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    if config.norm == "rmsnorm":
        return nnx.RMSNorm(config.width, epsilon=config.norm_eps, rngs=rngs)
    kind = StdLayerNorm if config.norm == "layernorm_std" else nnx.LayerNorm
    # Flax's default, the one-pass variance, loses digits where the mean is large.
    return kind(
        config.width,
        epsilon=config.norm_eps,
        use_bias=config.norm_bias,
        use_fast_variance=False,
        rngs=rngs,
    )


class StdLayerNorm(nnx.LayerNorm):
    """Divides by std + eps, where LayerNorm divides by sqrt(var + eps)."""

    def __call__(
        self, x: Float[Array, "... width"], *, mask: Array | None = None
    ) -> Float[Array, "... width"]:
        assert self.scale is not None
        x = x.astype(jnp.promote_types(x.dtype, self.scale[...].dtype))
        centred = x - x.mean(-1, keepdims=True)
        # The floor keeps the root's gradient finite on a constant row.
        std = jnp.sqrt(jnp.maximum(jnp.square(centred).mean(-1, keepdims=True), 1e-30))
        scaled: Array = centred / (std + self.epsilon) * self.scale[...]
        return scaled if self.bias is None else scaled + self.bias[...]


class MLP(nnx.Module):
    """`activation` may be replaced by any function or module. In SwiGLU it acts on the gate."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        linear = partial(make_linear, config, dtype, rngs, bias=config.mlp_bias)
        self.gate = linear(config.width, config.mlp_width) if config.mlp == "swiglu" else None
        self.up = linear(config.width, config.mlp_width)
        self.down = linear(config.mlp_width, config.width, kind="residual_matrix")
        self.kind = config.mlp

    # A method, since Flax would not let a module replace an attribute that began as a function.
    def activation(self, x: Array) -> Array:
        # In half precision, a CPU would round after each of its operations.
        return ACTIVATIONS[self.kind](x.astype(jnp.float32)).astype(x.dtype)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        # The backward pass keeps its input, and none of its parts. JAX caches a trace by its
        # function, so only a new function sees the current weights of a learned activation.
        activation = jax.checkpoint(lambda y: self.activation(y))
        if self.gate is None:
            return self.down(activation(self.up(x)))
        return self.down(activation(self.gate(x)) * self.up(x))


class Head(NamedTuple):
    """The last projection, as plain arrays, so that the loss can apply it chunk by chunk."""

    weight: Float[Array, "vocab width"]
    bias: Float[Array, " vocab"] | None
    cap: float
    dtype: DTypeLike

    def __call__(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        given = hidden.astype(self.dtype), self.weight.astype(self.dtype)
        # A CPU uses its bf16 instructions only for a result in fp32.
        logits: Array = jax.lax.platform_dependent(
            *given,
            cpu=partial(jnp.inner, preferred_element_type=jnp.float32),
            default=lambda a, b: jnp.inner(a, b).astype(jnp.float32),
        )
        if self.bias is not None:
            logits += self.bias
        return self.cap * jnp.tanh(logits / self.cap) if self.cap else logits


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    """Without a key, as when scoring or decoding, it does nothing."""
    if key is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def split(key: Array | None, count: int) -> list[Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))


class QKNorm(nnx.Module):
    """RMSNorm of each head, in fp32. The result keeps the input's type."""

    def __init__(self, config: ModelConfig) -> None:
        self.eps = config.norm_eps
        self.scale = nnx.Param(jnp.ones(config.head_dim)) if config.qk_norm_gain else None

    def __call__(self, x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
        normed = unit_rms(x.astype(jnp.float32), self.eps)
        return (normed if self.scale is None else normed * self.scale[...]).astype(x.dtype)


def unit_rms(x: Float[Array, "... dim"], eps: float) -> Float[Array, "... dim"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)).astype(x.dtype)


class Rotation(NamedTuple):
    cos: Float[Array, "#batch time 1 half"]
    sin: Float[Array, "#batch time 1 half"]


def rope_rotation(config: ModelConfig, positions: Int[Array, "#batch time"]) -> Rotation:
    pairs = jnp.arange(0, config.head_dim, 2)
    frequencies = 1.0 / config.rope_base ** (pairs / config.head_dim)
    if config.rope_factor > 1:  # Llama 3 slows the pairs that seldom turn in its first context.
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        turns = frequencies * (config.rope_original_context / math.tau)
        kept = ((turns - low) / (high - low)).clip(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / config.rope_factor)
    angles = positions[..., None, None] * frequencies
    # The barrier keeps XLA from computing the sines again inside every layer's kernels.
    return Rotation(*jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles))))


def rotate(
    x: Float[Array, "batch time heads dim"], rotation: Rotation
) -> Float[Array, "batch time heads dim"]:
    """RoPE, in fp32. Channel i pairs with channel i + dim / 2."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = rotation
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.astype(x.dtype)
