"""Decoding from a preallocated KV cache."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from torch_gpt import kernels
from torch_gpt.attention import LayerCache
from torch_gpt.device import Runtime, fetch
from torch_gpt.kernels.loss import head_logits
from torch_gpt.layers import Head
from torch_gpt.model import GPT
from torch_gpt.network import Network
from torch_gpt.sharding import World
from twingpt.backend import GREEDY_RUN, NOT_FINITE, Floats, Ids

SMALLEST_COMPILED = 1024
"""A compiled step's cache holds this many tokens times a power of four, so few are compiled."""


class Storage(NamedTuple):
    """What a step reads besides the model. A CUDA graph is recorded again if any of it moves."""

    cache: list[LayerCache]
    cast: dict[Tensor, Tensor]
    """A copy in half precision of each weight."""


class TorchDecoder:
    greedy_run = GREEDY_RUN

    def __init__(
        self,
        network: Network,
        runtime: Runtime,
        world: World,
        rows: int,
        capacity: int,
        spare: list[Storage] | None = None,
    ) -> None:
        """With `spare`, it is compiled. It takes its storage from there, and leaves it there."""
        model, self.compiled = network.gpt, spare is not None
        self.model, self.runtime, self.world = model.eval(), runtime, world
        if spare is None:
            storage = Storage(self._new_cache(rows, capacity), {})
        else:
            storage = self._reused(spare, rows, capacity)
            weakref.finalize(self, spare.append, storage)
        self.cache, self.cast = storage
        self.swaps, self.head = kernels.inference_kernels(network), None
        # Autocast would cast every weight again for each token. FSDP holds no whole ones to cast.
        if runtime.dtype != torch.float32 and not world.sharded:
            linears = [module for module in model.blocks.modules() if type(module) is nn.Linear]
            for linear in linears:
                cast = {
                    name: self._cast(tensor)
                    for name, tensor in linear.named_parameters(recurse=False)
                }
                self.swaps.append(kernels.Swap(linear, "_parameters", linear._parameters | cast))
            weight, bias, cap = model.output_head()
            self.head = Head(self._cast(weight), None if bias is None else self._cast(bias), cap)

    def prefill(self, tokens: Ids, lengths: Ids) -> Floats:
        # Eager torch gains nothing from the padding that fixes shapes.
        inputs = self.runtime.put(tokens[:, : lengths.max()])
        with self._running(compiled=False):
            hidden = self.model.hidden(inputs, self.cache)
            last = hidden[torch.arange(len(tokens)), self.runtime.put(lengths) - 1]
            return fetch(head_logits(self.head or self.model.output_head(), last))

    def step(self, tokens: Ids, positions: Ids) -> Floats:
        inputs, at = self.runtime.put(tokens), self.runtime.put(positions)
        with self._running(self.compiled):
            return fetch(self._step(inputs, at, int(positions.max()), None)[0])

    def greedy(self, tokens: Ids, positions: Ids, count: int, vocab_size: int) -> Ids:
        inputs, at, made = self.runtime.put(tokens), self.runtime.put(positions), []
        with self._running(self.compiled):
            for ahead in range(count):
                _, top = self._step(inputs, at + ahead, int(positions.max()) + ahead, vocab_size)
                inputs = top.clone()  # A compiled step overwrites its outputs at the next call.
                made.append(inputs)
        return torch.stack(made, 1).cpu().numpy().astype(np.int32)

    def _step(
        self, tokens: Tensor, positions: Tensor, last: int, vocab_size: int | None
    ) -> tuple[Tensor, Tensor]:
        if self.compiled:
            torch.compiler.cudagraph_mark_step_begin()
            step, filled = _compiled_step(), self.cache
        else:
            step = _step
            filled = [LayerCache(k[:, :, : last + 1], v[:, :, : last + 1]) for k, v in self.cache]
        return step(self.model, self.head, filled, tokens, positions, vocab_size)

    @contextmanager
    def _running(self, compiled: bool) -> Iterator[None]:
        with self.runtime.inference(compiled), kernels.installed(self.swaps):
            yield
        self.world.reshard(self.model)

    def _new_cache(self, rows: int, capacity: int) -> list[LayerCache]:
        config, runtime = self.model.config, self.runtime

        def zeros(dim: int) -> Tensor:
            shape = (rows, config.kv_heads, capacity, dim)
            tensor = torch.zeros(shape, dtype=runtime.dtype, device=runtime.device)
            if self.compiled:  # A CUDA graph may write to an input only if it never moves.
                torch._dynamo.mark_static_address(tensor, guard=False)
            return tensor

        return [
            LayerCache(zeros(config.head_dim), zeros(config.value_dim)) for _ in self.model.blocks
        ]

    def _reused(self, spare: list[Storage], rows: int, capacity: int) -> Storage:
        cache, cast = spare.pop() if spare else Storage([], {})
        if cache and len(cache[0].keys) == rows and cache[0].keys.shape[2] >= capacity:
            # A NaN that an earlier text has left would pass through the mask.
            return Storage([LayerCache(k.zero_(), v.zero_()) for k, v in cache], cast)
        size = SMALLEST_COMPILED
        while size < capacity:
            size *= 4
        return Storage(self._new_cache(rows, min(size, self.model.config.context)), cast)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor in self.cast:
            return self.cast[tensor].copy_(tensor.detach())
        # As a parameter, a compiled step reads it in place, and does not copy it in at each call.
        made = nn.Parameter(tensor.detach().to(self.runtime.dtype), requires_grad=False)
        return self.cast.setdefault(tensor, made)


def _step(
    model: GPT,
    head: Head | None,
    caches: list[LayerCache],
    tokens: Int[Tensor, " batch"],
    positions: Int[Tensor, " batch"],
    vocab_size: int | None,
) -> tuple[Float[Tensor, "batch vocab"], Int[Tensor, " batch"]]:
    """The logits and the likeliest token. A token of `NOT_FINITE` may come back in."""
    hidden = model.hidden(tokens.clamp_min(0)[:, None], caches, positions[:, None])
    logits = head_logits(head or model.output_head(), hidden[:, 0])
    finite = logits.amax(1).isfinite()
    return logits, torch.where(finite, logits[:, :vocab_size].argmax(1), NOT_FINITE)


@cache
def _compiled_step() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_step, mode="reduce-overhead", dynamic=False)
