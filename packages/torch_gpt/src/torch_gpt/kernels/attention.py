"""Causal attention a block of queries at a time, each against only the keys that it may see.

That skips the masked half of the scores, and all that lie outside a sliding window.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_gpt import attention
from twingpt.backend.windows import QUERY_BLOCK, spans

MAX_TIME = 2048
"""The attention weights are kept for the backward pass, and they grow as the square of this."""


def attend_in_window(
    q: Float[Tensor, "batch heads time head_dim"],
    k: Float[Tensor, "batch kv_heads time head_dim"],
    v: Float[Tensor, "batch kv_heads time value_dim"],
    dropout: float,
    window: int,
) -> Float[Tensor, "batch heads time value_dim"]:
    """By torch's own kernels, on any device. The first `window` queries need no mask."""
    free, parts = min(window, q.shape[2]), []
    parts.append(attention.attend(q[:, :, :free], k[:, :, :free], v[:, :, :free], dropout))
    for first, start, end in spans(q.shape[2], window, begin=free):
        at = torch.arange(start - first, end - first, device=q.device)[None]
        bias = attention.score_bias(attention.within(window, None), at, end - first)
        seen = k[:, :, first:end], v[:, :, first:end]
        parts.append(attention.attend(q[:, :, start:end], *seen, dropout, bias))
    return torch.cat(parts, 2)


def attend_in_blocks(
    q: Float[Tensor, "batch heads time head_dim"],
    k: Float[Tensor, "batch kv_heads keys head_dim"],
    v: Float[Tensor, "batch kv_heads keys value_dim"],
    dropout: float,
    bias: Float[Tensor, "1 #heads time keys"] | None = None,
    window: int = 0,
) -> Float[Tensor, "batch heads time value_dim"]:
    """For training on a CPU, where the fused kernel's backward pass is slow."""
    usual = q.shape[2] == k.shape[2] <= MAX_TIME  # A user's change may add keys.
    if usual and not dropout and bias is None:
        mixed: Tensor = BlockedAttention.apply(q, k, v, window)  # type: ignore[no-untyped-call]
        return mixed
    if window:
        return attend_in_window(q, k, v, dropout, window)
    return attention.attend(q, k, v, dropout, bias)


def attend_again(*given: Any, window: int = 0) -> Tensor:
    """`attend_in_blocks`, run again for the backward pass so that no attention weights are kept.

    This is for LoRA, where activations take most of the memory.
    """
    mixed: Tensor = checkpoint(attend_in_blocks, *given, window=window, use_reentrant=False)
    return mixed


class BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Float[Tensor, "batch heads time head_dim"],
        k: Float[Tensor, "batch kv_heads time head_dim"],
        v: Float[Tensor, "batch kv_heads time value_dim"],
        window: int,
    ) -> Float[Tensor, "batch heads time value_dim"]:
        ctx.kv_heads, ctx.window, time = k.shape[1], window, q.shape[2]
        groups = q.shape[1] // k.shape[1]
        q, k, v = _fold(q * q.shape[-1] ** -0.5, ctx.kv_heads), k.flatten(0, 1), v.flatten(0, 1)
        k, v = k.contiguous(), v.contiguous()
        hidden = q.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf)
        later, older = (x.repeat_interleave(groups, 0) for x in (hidden.triu(1), hidden.tril()))
        weights, mixed = [], []
        for first, start, end in spans(time, window, MAX_TIME // QUERY_BLOCK):
            scores = q[:, start * groups : end * groups] @ k[:, first:end].mT
            scores[:, :, start - first :] += later[: scores.shape[1], : end - start]
            if window and end > window:  # The first keys leave the window one by one.
                leaving = older[: scores.shape[1], first + window - start : end - start]
                scores[:, :, : leaving.shape[1]] += leaving
            weights.append(torch.softmax(scores, -1, out=scores))
            mixed.append(scores @ v[:, first:end])
        ctx.save_for_backward(q, k, v, *weights)
        return _unfold(torch.cat(mixed, 1), ctx.kv_heads, time)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, *weights = ctx.saved_tensors
        time, groups = k.shape[1], q.shape[1] // k.shape[1]
        d_q, d_k, d_v = [], torch.zeros_like(k), torch.zeros_like(v)
        d_mixed = _fold(gradients[0], ctx.kv_heads)
        blocks = spans(time, ctx.window, MAX_TIME // QUERY_BLOCK)
        for (first, start, end), weight in zip(blocks, weights, strict=True):
            rows, keys = slice(start * groups, end * groups), slice(first, end)
            d_v[:, keys] += weight.mT @ d_mixed[:, rows]
            d_weight = d_mixed[:, rows] @ v[:, keys].mT
            d_scores = torch._softmax_backward_data(d_weight, weight, -1, q.dtype)
            d_k[:, keys] += d_scores.mT @ q[:, rows]
            d_q.append(d_scores @ k[:, keys])
        return (
            _unfold(torch.cat(d_q, 1) * q.shape[-1] ** -0.5, ctx.kv_heads, time),
            d_k.unflatten(0, (-1, ctx.kv_heads)),
            d_v.unflatten(0, (-1, ctx.kv_heads)),
            None,
        )


def _fold(x: Float[Tensor, "batch heads time dim"], kv_heads: int) -> Float[Tensor, "n rows dim"]:
    """A group's queries at each time become rows that follow each other, and share their keys."""
    return (
        torch.unflatten(x, 1, (kv_heads, -1))
        .transpose(2, 3)
        .contiguous()
        .flatten(2, 3)
        .flatten(0, 1)
    )


def _unfold(
    x: Float[Tensor, "n rows dim"], kv_heads: int, time: int
) -> Float[Tensor, "batch heads time dim"]:
    return x.view(-1, kv_heads, time, x.shape[1] // time, x.shape[2]).transpose(2, 3).flatten(1, 2)
