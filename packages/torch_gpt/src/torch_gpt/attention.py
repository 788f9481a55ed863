"""Causal self-attention, with grouped-query attention (GQA) and a KV cache."""

import sys
from collections import UserDict
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_gpt.layers import QKNorm, Rotation, make_linear, rotate
from twingpt.config import ModelConfig

Mask = Callable[[Tensor, Tensor], Tensor]
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LayerCache(NamedTuple):
    keys: Float[Tensor, "batch kv_heads capacity head_dim"]
    values: Float[Tensor, "batch kv_heads capacity value_dim"]


class State(UserDict[str, Tensor]):
    """Tensors that a block leaves for later ones. FSDP would hand the block a copy of a `dict`."""


class Attention(nn.Module):
    """Three attributes may be replaced. The first two take a function or a module.

    - `edit_qkv(q, k, v, state)` returns new ones, before QK-norm and RoPE. Each is
      [batch, time, heads, dim].
    - `mask(queries, keys)` takes their positions, which broadcast to [batch, heads, queries, keys].
      It returns which pairs may attend, or floats to add to the scores. Attention stays causal.
    - `attend` takes the place of the function below. It cannot use the KV cache.

    `window` is the sliding window, or 0. The model sets it, since it depends on the layer.
    """

    edit_qkv: Callable[..., tuple[Tensor, Tensor, Tensor]] | None
    mask: Mask | None
    attend: Callable[..., Tensor]
    attend_in_window: Callable[..., Tensor] | None = None
    """The backend's kernel for a window, which skips the work that the mask would discard."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.window = config, 0
        for name, default in {"edit_qkv": None, "mask": None, "attend": attend}.items():
            if not hasattr(self, name):  # A subclass may have it as a method.
                setattr(self, name, default)
        width, bias = config.width, config.qkv_bias
        self.query = make_linear(width, config.heads * config.head_dim, bias)
        self.key = make_linear(width, config.kv_heads * config.head_dim, bias)
        self.value = make_linear(width, config.kv_heads * config.value_dim, bias)
        self.query_norm = QKNorm(config) if config.qk_norm else None
        self.key_norm = QKNorm(config) if config.qk_norm else None
        self.output = (
            make_linear(config.heads * config.value_dim, width, config.attention_output_bias)
            if config.attention_output
            else nn.Identity()
        )

    def forward(
        self,
        x: Float[Tensor, "batch time width"],
        state: State,
        rotation: Rotation | None,
        cache: LayerCache | None,
        positions: Int[Tensor, "batch 1"] | None,
    ) -> Float[Tensor, "batch time width"]:
        config = self.config
        q = self.query(x).unflatten(-1, (config.heads, -1))
        k = self.key(x).unflatten(-1, (config.kv_heads, -1))
        v = self.value(x).unflatten(-1, (config.kv_heads, -1))
        if self.edit_qkv is not None:
            q, k, v = self.edit_qkv(q, k, v, state)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        # A learned fp32 gain widens one of them, but the cache and the kernels want one type.
        mixes = not x.is_meta and torch.is_autocast_enabled(x.device.type)
        dtype = torch.get_autocast_dtype(x.device.type) if mixes else q.dtype
        q, k, v = (one.transpose(1, 2).to(dtype) for one in (q, k, v))

        mask = within(self.window, self.mask) if self.window else self.mask
        if cache is not None and positions is not None:
            mixed = attend_to_cache(q, k, v, cache, positions, mask)
        else:
            if cache is not None:
                cache.keys[:, :, : x.shape[1]] = k
                cache.values[:, :, : x.shape[1]] = v
            dropout = config.dropout if self.training else 0.0
            if mask is None:
                mixed = self.attend(q, k, v, dropout)
            elif self.attend_in_window and self.mask is None and q.shape[2] == k.shape[2]:
                mixed = self.attend_in_window(q, k, v, dropout, window=self.window)
            else:
                at = torch.arange(x.shape[1], device=x.device)[None]
                mixed = self.attend(q, k, v, dropout, score_bias(mask, at, x.shape[1]))
        projected: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return projected


def within(window: int, mask: Mask | None) -> Mask:
    """`mask`, for the last `window` keys only."""

    def windowed(queries: Tensor, keys: Tensor) -> Tensor:
        near = queries - keys < window
        if mask is None:
            return near
        given = mask(queries, keys)
        return near & given if given.dtype == near.dtype else torch.where(near, given, -torch.inf)

    return windowed


def score_bias(
    mask: Mask, positions: Int[Tensor, "#batch queries"], count: int
) -> Float[Tensor, "#batch #heads queries keys"]:
    """What `mask` and causality add to the scores of the first `count` keys."""
    queries = positions[:, None, :, None]
    keys = torch.arange(count, device=positions.device)[None, None, None]
    given = mask(queries, keys)
    bias = torch.where(given, 0.0, -torch.inf) if given.dtype == torch.bool else given.float()
    return torch.where(keys <= queries, bias, -torch.inf)


def attend(
    q: Float[Tensor, "batch heads time head_dim"],
    k: Float[Tensor, "batch kv_heads keys head_dim"],
    v: Float[Tensor, "batch kv_heads keys value_dim"],
    dropout: float,
    bias: Float[Tensor, "1 #heads time keys"] | None = None,
) -> Float[Tensor, "batch heads time value_dim"]:
    groups = q.shape[1] // k.shape[1]
    if groups > 1 and q.is_cuda and (bias is not None or not _suits_flash(q, v)):
        # The memory-efficient kernel knows no groups, and the fallback holds all scores.
        k, v, groups = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1), 1
    if bias is not None:
        # A mask can give NaN gradients in cuDNN's kernel (pytorch#196678).
        with sdpa_kernel(WITHOUT_CUDNN):
            return F.scaled_dot_product_attention(
                q, k, v, bias.to(q.dtype), dropout, enable_gqa=groups > 1
            )
    # Padding is on the right, so the causal flag is enough. A mask would rule out flash attention.
    return F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=groups > 1
    )


def _suits_flash(q: Tensor, v: Tensor) -> bool:
    """On CUDA: half precision, Ampere or later, and heads that every such card takes."""
    heads = q.shape[-1] == v.shape[-1] <= 192
    built = sys.platform == "linux"  # torch for Windows has no flash attention.
    half = q.dtype != torch.float32
    return built and heads and half and torch.cuda.get_device_properties(q.device).major >= 8


def attend_to_cache(
    q: Float[Tensor, "batch heads 1 head_dim"],
    k: Float[Tensor, "batch kv_heads 1 head_dim"],
    v: Float[Tensor, "batch kv_heads 1 value_dim"],
    cache: LayerCache,
    positions: Int[Tensor, "batch 1"],
    mask: Mask | None = None,
) -> Float[Tensor, "batch heads 1 value_dim"]:
    """Write one token a row into the cache, then attend to all that the row holds."""
    batch, kv_heads, capacity, _ = cache.keys.shape
    slots = positions[:, None, :, None]
    cache.keys.scatter_(2, slots.expand_as(k), k)
    cache.values.scatter_(2, slots.expand_as(v), v)
    visible = torch.arange(capacity, device=q.device) <= slots
    if mask is not None:
        bias = score_bias(mask, positions, capacity).expand(batch, q.shape[1], 1, capacity)
        visible = bias.reshape(batch, kv_heads, -1, capacity).to(q.dtype)
    # A group's queries stand in the place of time, so that its keys are read once.
    grouped = q.reshape(batch, kv_heads, -1, q.shape[-1])
    mixed = F.scaled_dot_product_attention(grouped, cache.keys, cache.values, visible)
    return mixed.reshape(batch, q.shape[1], 1, -1)
