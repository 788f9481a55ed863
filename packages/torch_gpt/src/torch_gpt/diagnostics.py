"""The sizes of activations, logits, gradients and updates. Measuring them changes no step."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from torch_gpt.attention import Attention
from torch_gpt.kernels import Swap, installed
from torch_gpt.network import Network
from torch_gpt.optim import Optimizer, sum_of_squares
from torch_gpt.tracing import first_floats
from twingpt.backend.diagnostics import CHUNK, Activations, Norms, layer_of, layers

Real = Bool[Tensor, "batch time"]


def activations(network: Network, tokens: Int[Tensor, "batch time"], real: Real) -> Activations:
    """Each figure is reduced on the device as its layer ends, so no activation is kept."""
    names, stored = layers(network.outline), network.buffers()
    sizes: dict[str, Tensor] = {}
    scores: dict[str, Tensor] = {}

    def keep(found: dict[str, Tensor], name: str, value: Tensor) -> None:
        found[name] = torch.maximum(found.get(name, value), value)  # A layer may run twice.

    def ended(name: str, _module: nn.Module, _args: object, output: object) -> None:
        if (x := first_floats(output)) is not None:
            keep(sizes, name, _rms(x, real))

    def watched(name: str, attend: Callable[..., Tensor], *given: Any) -> Tensor:
        keep(scores, name, _attention_logit(real, *given))
        return attend(*given)

    with ExitStack() as hooks:
        for path, module in network.module.named_modules():
            if path in names:
                hooks.enter_context(module.register_forward_hook(partial(ended, names[path])))
            if isinstance(module, Attention):
                attend = partial(watched, names.get(layer_of(f"{path}."), path), module.attend)
                swaps = [Swap(module, "attend", attend), Swap(module, "attend_in_window", None)]
                hooks.enter_context(installed(swaps))
        if network.outline.fused:
            hidden, head = network.gpt.hidden(tokens)[real], network.gpt.output_head()
            top = torch.stack([head(rows).abs().max() for rows in hidden.split(CHUNK)]).max()
        else:
            top = network.logits(tokens).abs().amax(-1)[real].max()
    network.restore(stored)
    rms, logits = ({name: float(x) for name, x in one.items()} for one in (sizes, scores))
    return Activations(rms, logits, float(top))


def _rms(x: Tensor, real: Real) -> Float[Tensor, ""]:
    squares = x.float().square()
    if x.shape[:2] not in (real.shape, (1, real.shape[1])):
        return squares.mean().sqrt()
    return squares.reshape(*x.shape[:2], -1).mean(-1).expand_as(real)[real].mean().sqrt()


def _attention_logit(
    real: Real, q: Tensor, k: Tensor, _v: Tensor, _dropout: float, bias: Tensor | None = None
) -> Float[Tensor, ""]:
    """The arguments after `real` are those of `attend`."""
    time, count, tops = q.shape[2], k.shape[2], []
    keys = k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[3] ** -0.5
    at = torch.arange(count, device=q.device)
    for start in range(0, time, CHUNK):
        rows = slice(start, start + CHUNK)
        with torch.autocast(q.device.type, enabled=False):
            scores = q[:, :, rows].float() @ keys
        if bias is not None:
            scores += bias[..., rows, :]
        hidden = (at > at[count - time :][rows, None]) | ~real[:, None, rows, None]
        tops.append(scores.masked_fill_(hidden, -torch.inf).max())
    return torch.stack(tops).max()


@torch.no_grad()
def measured_update(optimizer: Optimizer, lr: float) -> tuple[Float[Tensor, ""], dict[str, Norms]]:
    """`optimizer.update`. The copy of the weights takes room that the activations have left."""
    world, tensors, scale = optimizer.world, optimizer.parameters, float(optimizer.loss_scale)

    def norms(parts: Iterable[Tensor]) -> Float[Tensor, " tensors"]:
        squares = torch.stack([sum_of_squares([part]) for part in parts])
        return (world.sum(squares) if world.sharded else squares).sqrt()

    gradients = norms(optimizer.gradients().values()) / scale
    before = [world.local(tensor).clone() for tensor in tensors.values()]
    weights, norm = norms(before), optimizer.update(lr)
    after = map(world.local, tensors.values())
    updates = norms(old.sub_(new) for old, new in zip(before, after, strict=True))
    rows = torch.stack([gradients, weights, updates], 1).tolist()
    return norm, {name: Norms(*row) for name, row in zip(tensors, rows, strict=True)}
