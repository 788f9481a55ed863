"""Causal self-attention, with grouped-query attention (GQA) and a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jax_gpt.layers import QKNorm, Rotation, dropout, make_linear, rotate
from twingpt.config import ModelConfig

Mask = Callable[[Array, Array], Array]


@jax.tree_util.register_dataclass
@dataclass
class LayerCache:
    """Attention replaces both fields; a jitted caller returns the cache to keep them."""

    keys: Float[Array, "batch kv_heads capacity head_dim"]
    values: Float[Array, "batch kv_heads capacity value_dim"]


State = dict[str, Array]
"""Arrays that a block leaves for later ones."""


class Attention(nnx.Module):
    """Three attributes may be replaced. The first two take a function or a module.

    - `edit_qkv(q, k, v, state)` returns new ones, before QK-norm and RoPE. Each is
      [batch, time, heads, dim].
    - `mask(queries, keys)` takes their positions, which broadcast to [batch, heads, queries, keys].
      It returns which pairs may attend, or floats to add to the scores. Attention stays causal.
    - `attend` takes the place of the function below. It cannot use the KV cache.

    `window` is the sliding window, or 0. The model sets it, since it depends on the layer.
    """

    # On the class, so that Flax lets either a function or a module take their places.
    edit_qkv: Callable[..., tuple[Array, Array, Array]] | None = None
    mask: Mask | None = None
    attend_in_window: Callable[..., Array] | None = None
    """The backend's kernel for a window, which skips the work that the mask would discard."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, cudnn: bool, rngs: nnx.Rngs) -> None:
        self.config, self.dtype, self.window = config, dtype, 0
        self.project = project  # An attribute, so that a faster kernel can take its place.
        # cuDNN's kernel wants one head size, in multiples of 8 up to 128.
        size = config.head_dim
        cudnn = cudnn and size == config.value_dim and size % 8 == 0 and size <= 128
        if not hasattr(self, "attend"):  # A subclass may have it as a method.
            self.attend: Callable[..., Array] = attend_with_cudnn if cudnn else attend
        linear = partial(make_linear, config, dtype, rngs)
        width, bias = config.width, config.qkv_bias
        self.query = linear(width, config.heads * config.head_dim, bias, name="query")
        self.key = linear(width, config.kv_heads * config.head_dim, bias, name="key")
        self.value = linear(width, config.kv_heads * config.value_dim, bias)
        self.query_norm = QKNorm(config) if config.qk_norm else None
        self.key_norm = QKNorm(config) if config.qk_norm else None
        self.output = (
            linear(
                config.heads * config.value_dim,
                width,
                config.attention_output_bias,
                "residual_matrix",
            )
            if config.attention_output
            else None
        )

    def __call__(
        self,
        x: Float[Array, "batch time width"],
        state: State,
        rotation: Rotation | None,
        cache: LayerCache | None,
        positions: Int[Array, "batch 1"] | None,
        key: Array | None,
    ) -> Float[Array, "batch time width"]:
        config, (batch, time, _) = self.config, x.shape
        q, k, v = self.project(x, self.query, self.key, self.value)
        q = q.reshape(batch, time, config.heads, -1)
        k = k.reshape(batch, time, config.kv_heads, -1)
        v = v.reshape(batch, time, config.kv_heads, -1)
        if self.edit_qkv is not None:
            q, k, v = self.edit_qkv(q, k, v, state)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        # A learned fp32 gain widens one of them, but the cache and the kernels want one type.
        if jnp.dtype(self.dtype).itemsize < 4:
            q, k, v = (one.astype(self.dtype) for one in (q, k, v))

        mask = within(self.window, self.mask) if self.window else self.mask
        if cache is not None and positions is not None:
            mixed = attend_to_cache(q, k, v, cache, positions, mask)
        else:
            if cache is not None:
                cache.keys = cache.keys.at[:, :, :time].set(k.swapaxes(1, 2))
                cache.values = cache.values.at[:, :, :time].set(v.swapaxes(1, 2))
            if mask is None:
                mixed = self.attend(q, k, v, config.dropout, key)
            elif self.attend_in_window and self.mask is None and q.shape[1] == k.shape[1]:
                mixed = self.attend_in_window(q, k, v, config.dropout, key, window=self.window)
            else:
                bias = score_bias(mask, jnp.arange(time)[None], time)
                mixed = self.attend(q, k, v, config.dropout, key, bias)
        mixed = mixed.reshape(batch, time, -1)
        return mixed if self.output is None else self.output(mixed)


def project(x: Float[Array, "batch time width"], *linears: nnx.Linear) -> list[Array]:
    return [linear(x) for linear in linears]


def within(window: int, mask: Mask | None) -> Mask:
    """`mask`, for the last `window` keys only."""

    def windowed(queries: Array, keys: Array) -> Array:
        near = queries - keys < window
        if mask is None:
            return near
        given = mask(queries, keys)
        return near & given if given.dtype == near.dtype else jnp.where(near, given, -jnp.inf)

    return windowed


def score_bias(
    mask: Mask, positions: Int[Array, "#batch queries"], count: int
) -> Float[Array, "#batch #heads queries keys"]:
    """What `mask` and causality add to the scores of the first `count` keys."""
    queries, keys = positions[:, None, :, None], jnp.arange(count)[None, None, None]
    given = mask(queries, keys)
    bias = jnp.where(given, 0.0, -jnp.inf) if given.dtype == bool else given.astype(jnp.float32)
    return jnp.where(keys <= queries, bias, -jnp.inf)


def attend(
    q: Float[Array, "batch time heads head_dim"],
    k: Float[Array, "batch time kv_heads head_dim"],
    v: Float[Array, "batch time kv_heads value_dim"],
    rate: float,
    key: Array | None,
    bias: Float[Array, "1 #heads time time"] | None = None,
    window: int = 0,
) -> Float[Array, "batch time heads value_dim"]:
    visible = jnp.tri(q.shape[1], dtype=bool)[None]
    visible = jnp.triu(visible, 1 - window) if window else visible
    return _mix(q, k.swapaxes(1, 2), v.swapaxes(1, 2), visible, bias, rate, key)


def attend_with_cudnn(
    q: Array,
    k: Array,
    v: Array,
    rate: float,
    key: Array | None,
    bias: Array | None = None,
    window: int = 0,
) -> Array:
    # Padding is on the right, so the causal flag is enough. A mask can give NaN gradients in
    # this kernel (pytorch#196678).
    if bias is not None or q.shape[1] % 2 or (rate and key is not None):
        return attend(q, k, v, rate, key, bias, window)
    before = (window - 1, 0) if 0 < window < q.shape[1] else None
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=before, implementation="cudnn"
    )


def attend_to_cache(
    q: Float[Array, "batch 1 heads head_dim"],
    k: Float[Array, "batch 1 kv_heads head_dim"],
    v: Float[Array, "batch 1 kv_heads value_dim"],
    cache: LayerCache,
    positions: Int[Array, "batch 1"],
    mask: Mask | None = None,
) -> Float[Array, "batch 1 heads value_dim"]:
    """Write one token a row into the cache, then attend to all that the row holds."""
    batch, kv_heads, capacity, _ = cache.keys.shape
    slots = (jnp.arange(batch * kv_heads).reshape(batch, -1) * capacity + positions).ravel()

    def written(held: Array, new: Array) -> Array:
        # As rows of one table: for any other form, XLA copies the whole cache at each token.
        table = held.reshape(-1, held.shape[-1])
        return table.at[slots].set(new.reshape(len(slots), -1)).reshape(held.shape)

    cache.keys, cache.values = written(cache.keys, k), written(cache.values, v)
    visible = jnp.arange(capacity) <= positions[:, :, None]
    bias = None if mask is None else score_bias(mask, positions, capacity)
    return _mix(q, cache.keys, cache.values, visible, bias, 0.0, None)


def _mix(
    q: Float[Array, "batch queries heads head_dim"],
    k: Float[Array, "batch kv_heads keys head_dim"],
    v: Float[Array, "batch kv_heads keys value_dim"],
    visible: Bool[Array, "#batch queries keys"],
    bias: Float[Array, "#batch #heads queries keys"] | None,
    rate: float,
    key: Array | None,
) -> Float[Array, "batch queries heads value_dim"]:
    batch, queries, heads, head_dim = q.shape
    groups = heads // k.shape[1]
    # A group's queries follow each other in time, so that its keys are read once.
    grouped = (q * head_dim**-0.5).swapaxes(1, 2).reshape(batch, -1, groups * queries, head_dim)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, k, preferred_element_type=jnp.float32)
    if bias is not None:
        scores += jnp.broadcast_to(bias, (batch, heads, queries, k.shape[2])).reshape(scores.shape)
    scores = jnp.where(jnp.tile(visible, (1, groups, 1))[:, None], scores, -jnp.inf)
    weights = dropout(jax.nn.softmax(scores), rate, key).astype(v.dtype)
    return (weights @ v).reshape(batch, heads, queries, -1).swapaxes(1, 2)
