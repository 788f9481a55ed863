"""The head and the cross-entropy together, so that all logits never exist at once in fp32."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional as F

from torch_gpt.layers import Head
from twingpt.backend import IGNORE

# Logits in one chunk. A CPU wants them near its cache; a GPU wants few, large kernels.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}


def chunk_rows(weight: Tensor) -> int:
    return max(1, CHUNK_LOGITS.get(weight.device.type, 2**26) // len(weight))


def token_scores(
    hidden: Float[Tensor, "tokens width"],
    head: Head,
    targets: Int[Tensor, " tokens"],
) -> tuple[Float[Tensor, " tokens"], Bool[Tensor, " tokens"]]:
    """Each target's loss, and whether it was the top token."""
    losses, is_top, rows = [], [], chunk_rows(head.weight)
    for part, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
        logits = head(part)
        top, best = logits.max(-1, keepdim=True)
        is_top.append(best[:, 0] == wanted)
        picked = logits.sub_(top).gather(1, wanted[:, None])[:, 0]
        losses.append(logits.exp_().sum(-1).log() - picked)
    return torch.cat(losses), torch.cat(is_top)


class ChunkedLoss(torch.autograd.Function):
    """`scale` times the summed loss. Each chunk's gradient is taken while its logits exist.

    The scale goes in here, before any rounding to half precision, and the result must be the
    root of the backward pass: multiplying the stored gradients again would cost a pass over the
    largest matrix of the model.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Float[Tensor, "tokens width"],
        weight: Float[Tensor, "vocab width"],
        bias: Float[Tensor, " vocab"] | None,
        cap: float,
        targets: Int[Tensor, " tokens"],
        scale: Float[Tensor, ""],
        dtype: torch.dtype,
    ) -> Float[Tensor, ""]:
        rows = min(chunk_rows(weight), len(hidden))
        matrix = weight.to(dtype)
        buffer = matrix.new_empty(rows, len(weight))
        total = torch.zeros_like(scale)
        d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        d_bias = None if bias is None else torch.zeros_like(bias)
        for start in range(0, len(hidden), rows):
            part, wanted = hidden[start : start + rows].to(dtype), targets[start : start + rows]
            logits = torch.mm(part, matrix.T, out=buffer[: len(part)]).float()
            if bias is not None:
                logits += bias
            if cap:
                slope = 1 - logits.div_(cap).tanh_().square()
                logits *= cap
            share = (wanted != IGNORE)[:, None] * scale
            wanted = wanted.clamp_min(0)[:, None]
            log_probs = torch.log_softmax(logits, -1, out=logits)
            total -= (log_probs.gather(1, wanted) * share).sum()
            # d loss / d logits = softmax - one-hot.
            d_logits = log_probs.exp_().mul_(share).scatter_add_(1, wanted, -share)
            if cap:
                d_logits *= slope
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(dtype)
            d_hidden[start : start + rows] = d_logits @ matrix
            if dtype == weight.dtype:
                d_weight.addmm_(d_logits.T, part)
            else:
                d_weight += d_logits.T @ part
        ctx.gradients = d_hidden, d_weight, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of them allows autograd to keep them as .grad without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        return *gradients, None, None, None, None


def fused_loss(
    hidden: Float[Tensor, "tokens width"],
    weight: Float[Tensor, "vocab width"],
    bias: Float[Tensor, " vocab"] | None,
    cap: float,
    targets: Int[Tensor, " tokens"],
    scale: Float[Tensor, ""],
    dtype: torch.dtype,
) -> Float[Tensor, ""]:
    """The same value, for `torch.compile` on a GPU, which fuses the fp32 logits away.

    Tensor cores want a vocabulary in multiples of 128. The rows that pad it exist only here,
    and take no part in the softmax.
    """
    vocab = len(weight)
    padding = -vocab % 128
    padded_bias = None if bias is None else F.pad(bias.to(dtype), (0, padding))
    logits = Head(F.pad(weight.to(dtype), (0, 0, 0, padding)), padded_bias, cap)(hidden.to(dtype))
    real = torch.arange(vocab + padding, device=logits.device) < vocab
    logits = logits.masked_fill(~real, -torch.inf)
    return scale * F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
