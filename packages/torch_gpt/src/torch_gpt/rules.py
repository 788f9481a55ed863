"""twingpt's own update rules: AdamW, Muon and a moving average."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adamw import adamw

from torch_gpt.device import fetch
from torch_gpt.network import Network
from torch_gpt.optim import Rule, Step
from torch_gpt.sharding import World
from twingpt.backend import OptimizerState, muon
from twingpt.backend.parameters import Tensors
from twingpt.backend.rates import Rate, rates
from twingpt.config import OptimizerConfig

# Before torch 2.13, fused AdamW on Apple's GPU ignores grad_scale and found_inf (pytorch#186360).
CANNOT_SCALE_OR_SKIP = {"mps"}


def built_in_rules(
    network: Network, config: OptimizerConfig, state: OptimizerState, precision: str, world: World
) -> list[Rule]:
    groups = muon.groups(config, network.outline)
    taken = {name for group in groups for name in group}
    rest = [name for name in network.trained() if name not in taken]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    own = rates(config, network.outline)
    moments = partial(Moments, network, state=state, world=world)
    rules: list[Rule] = [AdamW(moments(rest, ("first_moment", "second_moment")), config, own)]
    for group in groups:
        neurons = Neurons(network, group, state) if config.normuon else None
        rules.append(Muon(moments(group, ("first_moment",)), neurons, config, own, dtype))
    return rules


class Moments:
    """Some of the parameters, with a tensor of each kind for each. They are stored by name."""

    def __init__(
        self,
        network: Network,
        names: list[str],
        kinds: Iterable[str],
        state: OptimizerState,
        world: World,
    ) -> None:
        every, self.turned, self.world = network.parameters(), network.outline.turned, world
        self.parameters, self.updates = {name: every[name] for name in names}, state.updates
        self.of = {kind: {name: torch.zeros_like(every[name]) for name in names} for kind in kinds}
        for kind, tensors in self.of.items() if state.moments else ():
            for name, tensor in tensors.items():
                stored = torch.from_numpy(self.turned(name, state.moment(kind, name)))
                world.local(tensor).copy_(world.share_of(stored))

    def copied(self) -> dict[str, Tensors]:
        return {
            kind: {name: self.turned(name, fetch(self.world.whole(x))) for name, x in held.items()}
            for kind, held in self.of.items()
        }


class AdamW:
    def __init__(self, moments: Moments, config: OptimizerConfig, rates: dict[str, Rate]) -> None:
        self.moments, self.config = moments, config
        self.groups: dict[Rate, list[str]] = {}
        for name in moments.parameters:
            self.groups.setdefault(rates[name], []).append(name)
        self.updates = {
            name: torch.tensor(float(moments.updates), device=parameter.device)
            for name, parameter in moments.parameters.items()
        }

    def update(self, step: Step) -> None:
        gradients, divisor, finite, lr = step
        config, local, parameters = self.config, self.moments.world.local, self.moments.parameters
        first, second = self.moments.of.values()
        in_kernel = divisor.device.type not in CANNOT_SCALE_OR_SKIP
        if not in_kernel:
            if not finite:
                return
            gradients = {name: gradients[name] / divisor for name in parameters}
        for rate, names in self.groups.items():
            adamw(
                [local(parameters[name]) for name in names],
                [gradients[name] for name in names],
                [local(first[name]) for name in names],
                [local(second[name]) for name in names],
                [],
                [self.updates[name] for name in names],
                # The fused kernel itself divides the gradients, and skips a step and its count.
                fused=True,
                grad_scale=divisor if in_kernel else None,
                found_inf=(~finite).float() if in_kernel else None,
                lr=lr * rate.lr,
                beta1=config.betas[0],
                beta2=config.betas[1],
                eps=config.eps,
                weight_decay=rate.weight_decay,
                amsgrad=False,
                maximize=False,
            )

    def state(self) -> dict[str, Tensors]:
        return self.moments.copied()


class MovingAverage:
    """Of the weights, with Adam's bias correction. It follows the rules that change them.

    It starts from the model as it is, and so stores nothing: a checkpoint's model is the average.
    """

    def __init__(self, network: Network, decay: float, updates: int, world: World) -> None:
        self.parameters, self.decay, self.local = network.trained(), decay, world.local
        self.average = {
            n: p.detach().to(torch.float32, copy=True) for n, p in self.parameters.items()
        }
        self.updates = torch.tensor(float(updates), device=next(iter(self.average.values())).device)

    def update(self, step: Step) -> None:
        self.updates += step.finite
        correction = -torch.expm1(self.updates.clamp_min(1) * math.log(self.decay))
        share = step.finite * (1 - self.decay) / correction
        for name, average in self.average.items():
            self.local(average).lerp_(self.local(self.parameters[name]).float(), share)

    def state(self) -> dict[str, Tensors]:
        return {}

    def to_evaluate(self) -> dict[str, Tensor]:
        return self.average


class Neurons:
    """NorMuon's second moments, for matrices of one shape. Every process holds all of them."""

    def __init__(self, network: Network, names: list[str], state: OptimizerState) -> None:
        self.names, self.turned = names, network.outline.turned
        stored = [self.turned(n, muon.neuron_moment(network.outline, n, state)) for n in names]
        self.moment = torch.tensor(np.stack(stored), device=network.parameters()[names[0]].device)

    def even_out(self, updates: Tensor, finite: Tensor) -> Tensor:
        squares = updates.square().mean(-1 if self.moment.shape[-1] == 1 else -2, keepdim=True)
        self.moment.lerp_(squares, finite * (1 - muon.BETA2))
        factors = 1 / self.moment.clamp_min(muon.FLOOR)
        before, after = (x.sum((-2, -1), keepdim=True) for x in (squares, squares * factors))
        return updates * (factors * before / after.clamp_min(muon.FLOOR)).sqrt()

    def copied(self) -> dict[str, Tensors]:
        each = zip(self.names, fetch(self.moment), strict=True)
        return {muon.NEURONS: {name: self.turned(name, moment) for name, moment in each}}


class Muon:
    """For matrices of one shape. See `twingpt.backend.muon`.

    Under FSDP, every process orthogonalises whole matrices.
    """

    def __init__(
        self,
        moments: Moments,
        neurons: Neurons | None,
        config: OptimizerConfig,
        rates: dict[str, Rate],
        dtype: torch.dtype,
    ) -> None:
        self.moments, self.neurons, self.config, self.dtype = moments, neurons, config, dtype
        self.rates = [rates[name] for name in moments.parameters]

    def update(self, step: Step) -> None:
        """The number of kernels that it launches does not grow with the number of matrices."""
        gradients, divisor, finite, lr = step
        kept, world, named = self.config.muon_momentum, self.moments.world, self.moments.parameters
        (first,), parameters = self.moments.of.values(), [*map(world.local, named.values())]
        stacked = torch.where(finite, torch.stack([gradients[n] for n in named]).div_(divisor), 0.0)
        momenta = [*map(world.local, first.values())]
        moved = torch.stack(momenta).lerp_(stacked, finite * (1 - kept))
        torch._foreach_copy_(momenta, moved.unbind())
        directions = world.gathered(stacked.lerp_(moved, kept), next(iter(named.values())))
        del moved
        # A tensor may itself be a stack of matrices.
        updates = orthogonalise(directions.flatten(0, -3), self.dtype).reshape(directions.shape)
        if self.neurons:
            updates = self.neurons.even_out(updates, finite)
        for rate in dict.fromkeys(self.rates):
            places = [place for place, one in enumerate(self.rates) if one == rate]
            chosen, own = [parameters[place] for place in places], finite * (lr * rate.lr)
            changes = [world.share_of(updates[place]) for place in places]
            torch._foreach_mul_(changes, -own * muon.update_scale(updates.shape))
            torch._foreach_mul_(chosen, 1 - own * rate.weight_decay)
            torch._foreach_add_(chosen, changes)

    def state(self) -> dict[str, Tensors]:
        return self.moments.copied() | (self.neurons.copied() if self.neurons else {})


def orthogonalise(
    x: Float[Tensor, "matrices rows columns"], dtype: torch.dtype
) -> Float[Tensor, "matrices rows columns"]:
    """Newton-Schulz steps, which bring every singular value near 1."""
    a, b, c = muon.COEFFICIENTS
    tall = x.shape[1] > x.shape[2]
    x = x.mT if tall else x
    x = (x / x.square().sum((1, 2), keepdim=True).sqrt().clamp_min(muon.EPS)).to(dtype)
    for _ in range(muon.STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
