"""One training step: gradients over micro-batches, then the update."""

from contextlib import nullcontext

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_gpt import kernels
from torch_gpt.compiling import reset_compiler
from torch_gpt.device import fetch
from torch_gpt.diagnostics import measured_update
from torch_gpt.graph import GraphedPasses, why_no_graph
from torch_gpt.objective import Objective
from torch_gpt.optim import Optimizer
from torch_gpt.sharding import World
from twingpt.backend import Batch, OptimizerState, StepStats
from twingpt.backend.parameters import Tensors
from twingpt.backend.switches import note_fallback
from twingpt.usercode.code import seeded_host
from twingpt.usercode.terms import LossBatch


class Accumulator:
    """Gradient accumulation over the micro-batches of one batch."""

    def __init__(self, objective: Objective, world: World, limit: int | None) -> None:
        self.network, self.model = objective.network, objective.model
        self.runtime, self.world, self.limit = objective.runtime, world, limit
        may_skip_parameters = self.network.outline.custom or objective.own is not None
        self.objective = world.replicate(objective, may_skip_parameters)
        self.kernels, self.graph = kernels.training_kernels(self.network), None
        self.names: list[str] = []
        """Of the loss's terms, in the last pass that Python ran."""
        if self.runtime.cuda_graph and (reason := why_no_graph(self.model, world)):
            note_fallback("cuda_graph", reason)
        elif self.runtime.cuda_graph:
            self.graph = GraphedPasses(self.model, self.runtime)

    def __call__(
        self, batch: Batch, loss_scale: Float[Tensor, ""]
    ) -> tuple[Float[Tensor, ""], dict[str, Float[Tensor, ""]]]:
        """Set each `.grad` to `loss_scale` times the mean loss's gradient.

        Return the mean loss, and its terms.
        """
        put, world = self.runtime.put, self.world
        # Divide once, by the global count: a mean of means misweights ragged batches. DDP and
        # FSDP average over the processes, which the factor undoes.
        factor = loss_scale * world.size
        scale = factor / max(batch.count, 1)
        parts = batch.micro_batches(world.size, self.limit)
        ids = put(parts.inputs[world.rank]), put(parts.targets[world.rank])
        given = *ids, torch.full_like(scale, batch.progress), scale
        totals = self.graph(self._passes, *given) if self.graph else self._passes(*given)
        loss, *terms = world.sum(totals) / factor
        return loss, dict(zip(self.names, terms, strict=True))

    def _passes(
        self,
        inputs: Int[Tensor, "micro_batches rows time"],
        targets: Int[Tensor, "micro_batches rows time"],
        progress: Float[Tensor, ""],
        scale: Float[Tensor, ""],
    ) -> Float[Tensor, " totals"]:
        runtime, world, total = self.runtime, self.world, torch.zeros_like(scale)
        sums: dict[str, Tensor] = {}
        with runtime.training(), kernels.installed(self.kernels):
            for index in range(len(inputs)):
                with world.reducing(self.objective, self.model, last=index == len(inputs) - 1):
                    batch = LossBatch(inputs[index], targets[index], progress)
                    loss, terms = self.objective(batch, scale)
                    loss.backward()
                total += loss.detach()
                sums |= {name: sums.get(name, 0) + value for name, value in terms.items()}
        self.names = sorted(sums)
        return torch.stack([total, *map(sums.__getitem__, self.names)])


class TorchTrainer:
    def __init__(
        self, accumulate: Accumulator, optimizer: Optimizer, runs_users_code: bool
    ) -> None:
        self.accumulate, self.model, self.world = accumulate, accumulate.model, accumulate.world
        self.optimizer, self.runs_users_code = optimizer, runs_users_code

    def step(self, batch: Batch, lr: float, seed: int, measured: bool = False) -> StepStats:
        if not self.model.training:
            self.model.train()
        with seeded_host(seed) if self.runs_users_code else nullcontext():
            if self.runs_users_code or self.accumulate.network.config.dropout:
                self._seed(seed + self.world.rank)
            loss, terms = self.accumulate(batch, self.optimizer.loss_scale)
            if self.runs_users_code:  # An optimiser's noise must be the same in every process.
                self._seed((seed + 2**31) % 2**32)
            with self.accumulate.runtime.matmuls():
                if measured:
                    norm, norms = measured_update(self.optimizer, lr)
                else:
                    norm, norms = self.optimizer.update(lr), {}
        self.world.share_buffers(self.accumulate.network)
        scalars = {name: _Pending(value) for name, value in terms.items()}
        return StepStats(_Pending(loss), _Pending(norm), scalars, norms)

    def change_shape(self) -> None:
        if self.accumulate.runtime.compile:
            reset_compiler(len(self.accumulate.network.blocks()) or 1)

    def _seed(self, seed: int) -> None:
        # torch.manual_seed also visits every kind of device that is absent, which is slow.
        on_cpu = self.accumulate.runtime.device.type == "cpu"
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)

    @torch.no_grad()
    def apply(self, gradients: Tensors, lr: float) -> None:
        turned = self.accumulate.network.outline.turned
        for name, parameter in self.optimizer.parameters.items():
            parameter.grad = torch.empty_like(parameter)
            share = self.world.share_of(torch.as_tensor(turned(name, gradients[name])))
            self.world.local(parameter.grad).copy_(share).mul_(self.optimizer.loss_scale)
        self.optimizer.update(lr)

    def state(self) -> OptimizerState:
        return self.optimizer.state()

    def to_evaluate(self) -> Tensors:
        turned, whole = self.accumulate.network.outline.turned, self.world.whole
        found = self.optimizer.to_evaluate()
        return {name: turned(name, fetch(whole(tensor))) for name, tensor in found.items()}


class _Pending:
    """A scalar on its way to the host. `.item()` would wait for all that was queued after it."""

    def __init__(self, value: Tensor) -> None:
        self.value = value.to("cpu", non_blocking=value.is_cuda)
        self.arrived = torch.cuda.current_stream().record_event() if value.is_cuda else None

    def __float__(self) -> float:
        if self.arrived is not None:
            self.arrived.synchronize()
        return float(self.value)
