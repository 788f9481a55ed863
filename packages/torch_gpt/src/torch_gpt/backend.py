"""PyTorch behind twingpt's backend protocols."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_gpt import kernels
from torch_gpt.compiling import has_stayed_compiled
from torch_gpt.decode import Storage, TorchDecoder
from torch_gpt.device import Runtime, choose_runtime, fetch
from torch_gpt.diagnostics import activations
from torch_gpt.kernels.loss import logit_scores, token_scores
from torch_gpt.meter import TorchMeter
from torch_gpt.network import Network, built_in, guard_strays, seeded, users_own
from torch_gpt.objective import Objective
from torch_gpt.optim import Optimizer, Rule
from torch_gpt.own_rule import OwnRule
from torch_gpt.probe import TorchProbe
from torch_gpt.rules import MovingAverage, built_in_rules
from torch_gpt.sharding import World, join
from torch_gpt.step import Accumulator, TorchTrainer
from torch_gpt.tracing import record_calls
from twingpt.backend import (
    IGNORE,
    BackendInfo,
    BackendOptions,
    Batch,
    Decoder,
    Floats,
    Ids,
    OptimizerState,
    Scores,
)
from twingpt.backend.calls import Call
from twingpt.backend.decoding import CacheVerdicts, UncachedDecoder, row_slices
from twingpt.backend.diagnostics import Activations, Real
from twingpt.backend.lora import NO_LORA, with_factors
from twingpt.backend.naming import require_trainable
from twingpt.backend.parameters import Tensors
from twingpt.config import LoraConfig, ModelConfig, OptimizerConfig
from twingpt.system.allocator import keep_freed_memory
from twingpt.usercode.code import Code, Program
from twingpt.usercode.terms import logits_of


def start(options: BackendOptions) -> "TorchBackend":
    runtime = choose_runtime(options)
    if runtime.device.type == "cpu":
        keep_freed_memory()
    return TorchBackend(runtime, join(options, runtime.device))


class TorchBackend:
    def __init__(self, runtime: Runtime, world: World) -> None:
        self.runtime, self.world, self.is_leader = runtime, world, world.rank == 0
        on_gpu = runtime.device.type == "cuda"
        self.memory = torch.cuda.mem_get_info(runtime.device)[1] if on_gpu else None
        self.meter = TorchMeter(runtime)
        self.info = BackendInfo(
            name="torch",
            device=runtime.device_name,
            devices=world.size,
            precision=runtime.precision,
            residual_precision=runtime.residual_precision,
            attention=runtime.attention,
            versions={"torch": str(torch.__version__)},
        )

    @property
    def compiles(self) -> bool:
        return self.runtime.compile and has_stayed_compiled()

    def any(self, flag: bool) -> bool:
        return flag if self.world.size == 1 else bool(self.world.sum(torch.tensor(int(flag))))

    def model(
        self,
        config: ModelConfig,
        weights: Tensors | None,
        code: Code | None = None,
        seed: int = 0,
        *,
        keep_new: bool = False,
        lora: LoraConfig = NO_LORA,
    ) -> "TorchModel":
        program = None
        if code is not None:
            with seeded(0):  # A file may draw random numbers as it is imported.
                program = code.program("torch")
        if program and program.model:
            network = users_own(program, config, weights, self.runtime, seed, keep_new)
        else:
            network = built_in(
                config, with_factors(config, weights, lora, seed), self.runtime, lora
            )
        if program:
            guard_strays(network, program)
        self.world.shard(network, self.runtime.device)
        return TorchModel(network, program, self.runtime, self.world)

    def sizes_of(self, module: Any) -> tuple[int, list[int]]:
        copy = deepcopy(module).to(self.runtime.device).eval()
        with torch.no_grad():
            output = copy(torch.zeros((1, 2), dtype=torch.long, device=self.runtime.device))
        tables = [part.num_embeddings for part in copy.modules() if isinstance(part, nn.Embedding)]
        return getattr(logits_of(output), "shape", (1,))[-1], tables


class TorchModel:
    def __init__(
        self, network: Network, program: Program | None, runtime: Runtime, world: World
    ) -> None:
        self.network, self.program, self.runtime, self.world = network, program, runtime, world
        self.native, self.config, self.outline = network.module, network.config, network.outline
        self._trains, self._kernels = False, kernels.inference_kernels(network)
        self._cache = CacheVerdicts(network.config.vocab_size)
        self._spare: list[Storage] = []

    def score(self, batch: Batch) -> Scores:
        world = self.world
        padded, mine = batch.padded(world.size), slice(world.rank, None, world.size)
        targets = padded.targets[mine]
        real = targets != IGNORE
        with self._inference():
            losses, is_top = self._scores(padded.inputs[mine], targets)
        # Each process fills in its own rows, and the sum of these tables has them all.
        table = np.zeros((2, *padded.targets.shape), np.float32)
        table[0, mine][real], table[1, mine][real] = fetch(losses), fetch(is_top)
        table = world.sum(torch.from_numpy(table)).numpy()[:, : len(batch.targets)]
        return Scores(table[0], table[1] > 0)

    def _scores(self, inputs: Ids, targets: Ids) -> tuple[Tensor, Tensor]:
        """Of the targets that count."""
        put, real = self.runtime.put, targets != IGNORE
        if self.outline.fused:
            hidden = self.network.gpt.hidden(put(inputs))[torch.from_numpy(real)]
            return token_scores(hidden, self.network.gpt.output_head(), put(targets[real]))
        parts = [
            logit_scores(
                self.network.logits(put(inputs[rows]))[torch.from_numpy(real[rows])].float(),
                put(targets[rows][real[rows]]),
            )
            for rows in row_slices(inputs, self.config.vocab_size)
        ]
        losses, is_top = map(torch.cat, zip(*parts, strict=True))
        return losses, is_top

    def _next_logits(self, tokens: Ids, lengths: Ids, runtime: Runtime | None = None) -> Floats:
        put, network, parts = self.runtime.put, self.network, []
        tokens = tokens[:, : lengths.max()]
        with self._inference(runtime):
            for rows in row_slices(tokens, self.config.vocab_size):
                inputs = put(tokens[rows])
                last = torch.arange(len(inputs)), put(lengths[rows]) - 1
                if self.outline.fused:
                    hidden = network.gpt.hidden(inputs)  # Under FSDP, this gathers the head.
                    parts.append(network.gpt.output_head()(hidden[last]))
                else:
                    parts.append(network.logits(inputs)[last])
        return fetch(torch.cat(parts))

    @contextmanager
    def _inference(self, runtime: Runtime | None = None) -> Iterator[None]:
        self.native.eval()
        try:
            with (runtime or self.runtime).inference(), kernels.installed(self._kernels):
                yield
        finally:
            self.world.reshard(self.native)

    def logits(self, tokens: Ids) -> Floats:
        with self._inference():
            return fetch(self.network.logits(self.runtime.put(tokens)))

    def calls(self, tokens: Ids) -> list[Call]:
        with self.runtime.inference():
            return record_calls(self.native.eval(), self.runtime.put(tokens))

    def activations(self, tokens: Ids, real: Real) -> Activations:
        mask = torch.from_numpy(real).to(self.runtime.device)
        with self._inference():
            return activations(self.network, self.runtime.put(tokens), mask)

    def probe(self) -> TorchProbe:
        exact = replace(self.runtime, precision="fp32", residual_precision="fp32", fused_loss=False)
        return TorchProbe(self.network, self.program, exact, self.world)

    def gradients(self, batch: Batch) -> Tensors:
        return TorchProbe(self.network, self.program, self.runtime, self.world).gradients(batch)

    def weights(self, names: Collection[str] | None = None) -> Tensors:
        whole, turned = self.world.whole, self.outline.turned
        held = self.network.parameters()
        return {n: turned(n, fetch(whole(held[n]))) for n in (held if names is None else names)}

    def assign(self, weights: Tensors) -> None:
        world, parameters = self.world, self.network.parameters()
        for name, array in weights.items():
            share = world.share_of(torch.tensor(self.outline.turned(name, array)))
            world.local(parameters[name].detach()).copy_(share)

    def buffers(self) -> Tensors:
        return self.network.buffers()

    def decoder(self, rows: int, capacity: int) -> Decoder:
        if self.outline.custom and not self._may_cache(capacity):
            return UncachedDecoder(self._next_logits, capacity)
        # A sample in the middle of training is too short to repay a compilation.
        return self._cached(self.runtime, capacity, self.runtime.compile and not self._trains, rows)

    def _cached(self, runtime: Runtime, capacity: int, compiled: bool, rows: int) -> Decoder:
        if self.program and self.program.decoder:
            running = partial(self._inference, runtime)
            own: Decoder = self.program.decoder(self.native, running, capacity)
            return own
        spare = self._spare if compiled else None
        return TorchDecoder(self.network, runtime, self.world, rows, capacity, spare)

    def _may_cache(self, capacity: int) -> bool:
        has_one = self.outline.fused or bool(self.program and self.program.decoder)
        # Under FSDP, a probe that failed halfway would leave the processes out of step.
        if not has_one or self.world.sharded:
            return False
        exact = replace(self.runtime, precision="fp32")
        cached = partial(self._cached, exact, capacity, False)
        plain = partial(self._next_logits, runtime=exact)
        return self._cache.allow(cached, plain, capacity, self._trains)

    def trainer(
        self,
        config: OptimizerConfig,
        state: OptimizerState | None = None,
        micro_batch_size: int | None = None,
    ) -> TorchTrainer:
        network, program, runtime, world = self.network, self.program, self.runtime, self.world
        self._trains, self._spare, state = True, [], state or OptimizerState({})
        network = replace(network, outline=state.continued(self.outline))
        state.require_kind("torch", bool(program and program.optimizer))
        require_trainable(self.outline, runtime.recompute, runtime.residual_precision)
        if program and runtime.cuda_graph == "auto":
            # A replay runs no Python, so it would skip whatever the user's code does on the host.
            runtime = replace(runtime, cuda_graph=False)
        rules: list[Rule] = (
            [OwnRule(program, network, config, state, world)]
            if program and program.optimizer
            else built_in_rules(network, config, state, runtime.precision, world)
        )
        if config.ema_decay:
            rules.append(MovingAverage(network, config.ema_decay, state.updates, world))
        optimizer = Optimizer(
            network.trained(), rules, config.clip, state, runtime.precision, world
        )
        accumulate = Accumulator(Objective(network, program, runtime), world, micro_batch_size)
        return TorchTrainer(accumulate, optimizer, runs_users_code=program is not None)
