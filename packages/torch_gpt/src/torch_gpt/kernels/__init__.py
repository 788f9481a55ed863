"""Faster forms of the model's operations, which the backend puts in from outside.

Their backward passes are written by hand, which `torch.func` and `torch.export` cannot follow.
So they stand in the model only while the backend runs it, and `Model.native` stays plain torch.
Each replaces only what is still stock, and a stand-alone model gets none.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from torch_gpt.attention import Attention, attend
from torch_gpt.kernels import matmul
from torch_gpt.kernels.attention import attend_again, attend_in_blocks, attend_in_window

if TYPE_CHECKING:  # It imports LoRA's layer, which uses these kernels.
    from torch_gpt.network import Network

_LINEAR_FORWARD = nn.Linear.forward  # Before a user's file can have replaced it.


class Swap(NamedTuple):
    module: nn.Module
    attribute: str
    value: object


def inference_kernels(network: "Network") -> list[Swap]:
    windows = [Swap(part, "attend_in_window", attend_in_window) for part in _stock(network)]
    return windows + [
        Swap(module, "__class__", matmul.Linear)
        for module in ([] if network.outline.standalone else network.module.modules())
        if type(module) is nn.Linear
        and nn.Linear.forward is _LINEAR_FORWARD
        and matmul.uses_onednn(module.weight)
    ]


def training_kernels(network: "Network") -> list[Swap]:
    swaps = inference_kernels(network)
    if not next(network.module.parameters()).is_cpu:
        return swaps
    blocked = attend_again if network.outline.lora.rank else attend_in_blocks
    names = "attend", "attend_in_window"
    swaps += [Swap(part, name, blocked) for part in _stock(network) for name in names]
    if network.outline.fused and type(table := network.gpt.token_embedding) is nn.Embedding:
        # A tied head has a dense gradient already, so the embedding need only add its rows to it.
        tied = network.gpt.head is None and network.gpt.output_head().weight is table.weight
        swaps += [Swap(table, "sparse", True)] * (tied and not table.scale_grad_by_freq)
    return swaps


def _stock(network: "Network") -> list[Attention]:
    return [
        module
        for module in network.module.modules()
        if isinstance(module, Attention) and module.attend is attend and module.mask is None
    ]


@contextmanager
def installed(swaps: list[Swap]) -> Iterator[None]:
    before = [swap._replace(value=getattr(swap.module, swap.attribute)) for swap in swaps]
    for swap in swaps:
        object.__setattr__(*swap)
    try:
        yield
    finally:
        for swap in before:
            object.__setattr__(*swap)
