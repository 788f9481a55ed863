"""The loss of a micro-batch: the cross-entropy or a user's function, and the model's own terms."""

from contextvars import ContextVar

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from torch_gpt.attention import State
from torch_gpt.compiling import forget_failures, reset_compiler
from torch_gpt.device import Runtime
from torch_gpt.kernels import Swap, installed, matmul
from torch_gpt.kernels.loss import ChunkedLoss, why_not_fused
from torch_gpt.layers import Head
from torch_gpt.model import GPT
from torch_gpt.network import Network
from twingpt.backend import IGNORE
from twingpt.backend.switches import note_fallback
from twingpt.usercode.code import Program, called_with
from twingpt.usercode.objects import reachable
from twingpt.usercode.terms import (
    CROSS_ENTROPY,
    LossBatch,
    Terms,
    checked_logits,
    is_scalar,
    no_gradient,
    unused_scalar,
)

_RUN = ContextVar[tuple[Tensor, bool] | None]("run", default=None)
"""While a user's loss runs: what a target weighs in the step, and whether Triton is used."""


def cross_entropy(
    hidden: Float[Tensor, "*batch width"], head: Head | nn.Linear, targets: Int[Tensor, "*batch"]
) -> Float[Tensor, ""]:
    """The mean over the targets that are not -1, without ever holding all the logits.

    `head` is `model.output_head()` or a linear layer.
    """
    return cross_entropy_and_z_loss(hidden, head, targets, None)[0]


def cross_entropy_and_z_loss(
    hidden: Float[Tensor, "*batch width"],
    head: Head | nn.Linear,
    targets: Int[Tensor, "*batch"],
    weight: Float[Tensor, ""] | float | None,
) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
    """Also `weight` times the mean square of the logits' log-sum-exp, from the same pass."""
    if isinstance(head, nn.Linear) and type(head) in (nn.Linear, matmul.Linear):
        head = Head(head.weight, head.bias, 0.0)
    if not isinstance(head, Head):
        raise TypeError(f"head is a {type(head).__name__}. Give a plain nn.Linear or a Head.")
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"{list(targets.shape)} targets for {list(hidden.shape)} hidden states")
    count, device = (targets != IGNORE).sum().clamp_min(1), hidden.device.type
    scale, fused = _RUN.get() or (1 / count, False)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    z_scale = None if weight is None else (scale * weight).detach()
    rows, wanted = hidden.flatten(0, -2), targets.flatten()
    with torch.autocast(device, enabled=False):
        losses: tuple[Tensor, Tensor] = ChunkedLoss.apply(  # type: ignore[no-untyped-call]
            rows, *head, wanted, scale, dtype, fused, z_scale, scale * count
        )
    return losses


class Objective(nn.Module):
    """The model with its loss: the unit that is replicated and differentiated."""

    def __init__(self, network: Network, program: Program | None, runtime: Runtime) -> None:
        super().__init__()
        self.network, self.model, self.runtime = network, network.module, runtime
        self.file, self.own = (program.file, program.loss) if program else ("twingpt", None)
        self.gpts = [part for part in self.model.modules() if program and isinstance(part, GPT)]
        self.unchecked = network.outline.custom and self.own is None
        self.fused = runtime.fused_loss and network.outline.fused
        if self.fused:
            head = network.gpt.output_head()
            if reason := why_not_fused(head, runtime.dtype, self.own is not None):
                note_fallback("fused_loss", reason)
                self.fused = False
        if runtime.compile:
            # Block by block, so that one compilation serves them all and FSDP's hooks stay
            # outside. The embedding stays eager: compiled, its backward pass adds atomically, in
            # an order that varies, and a resumed run would not be bit-identical.
            blocks = network.blocks() or [self.model] * network.outline.custom
            reset_compiler(len(blocks))
            forget_failures()
            for block in blocks:
                block.compile()

    def forward(
        self, batch: LossBatch, scale: Float[Tensor, ""]
    ) -> tuple[Float[Tensor, ""], dict[str, Float[Tensor, ""]]]:
        """`scale` times the loss summed over the targets, and its terms in the same measure."""
        terms, plain = Terms(self.file), None

        def after_block(state: State) -> None:
            if torch.is_grad_enabled():  # A pass for a teacher's targets adds nothing.
                terms.from_state(state)

        with installed([Swap(gpt, "after_block", after_block) for gpt in self.gpts]):
            if self.own is None:
                plain = self._cross_entropy(batch, scale, terms)
            else:
                # The mean over no targets is NaN. Such a micro-batch gets some, and weighs nothing.
                targets = batch.targets * (batch.targets != IGNORE).any()
                given = self.model, batch._replace(targets=targets)
                with self.runtime.autocast():
                    terms.from_function(called_with(_RUN, (scale, self.fused), self.own, *given))
        if plain is not None and not terms.values:
            self._require_no_unused_scalar()
            return plain, {}
        values = {name: scale.new_zeros(()) + value for name, value in terms.values.items()}
        for name in terms.minimised:
            if not values[name].requires_grad and values[name] != 0:
                raise no_gradient(name, self.file)
        weight = scale * (batch.targets != IGNORE).sum()
        total = weight * sum(values[name] for name in terms.minimised)
        logged = {name: weight * value.detach() for name, value in values.items()}
        if plain is not None:
            return plain + total, {CROSS_ENTROPY: plain.detach()} | logged
        if not total.requires_grad:
            raise no_gradient(min(terms.minimised), self.file)
        return total, logged

    def _cross_entropy(self, batch: LossBatch, scale: Tensor, terms: Terms) -> Tensor:
        network, inputs, wanted = self.network, batch.inputs, batch.targets.flatten()
        if not network.outline.fused:
            with self.runtime.autocast():
                terms.from_output(output := self.model(inputs), self.model)
            logits = checked_logits(output, inputs.shape, network.config.vocab_size, self.file)
            logits = logits.flatten(0, 1).float()
            return scale * F.cross_entropy(logits, wanted, ignore_index=IGNORE, reduction="sum")
        with self.runtime.autocast():
            hidden = network.gpt.hidden(inputs).flatten(0, 1)
        # Prompts and padding need no logits. On a GPU, finding them would wait for the device.
        if wanted.is_cpu and not self.runtime.cuda_graph and not (real := wanted != IGNORE).all():
            hidden, wanted = hidden[real], wanted[real]
        loss: Tensor = ChunkedLoss.apply(  # type: ignore[no-untyped-call]
            hidden, *network.gpt.output_head(), wanted, scale, self.runtime.dtype, self.fused
        )[0]
        return loss

    def _require_no_unused_scalar(self) -> None:
        """Once. Many a mixture of experts leaves its balance loss in an attribute."""
        for path, value in reachable(self.model) if self.unchecked else ():
            if isinstance(value, Tensor) and is_scalar(value) and value.grad_fn is not None:
                raise unused_scalar(path, self.file)
        self.unchecked = False
