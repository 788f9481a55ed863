"""twingpt's own update rules: AdamW and Muon.

Each chooses its new moments first, and computes the changes from the chosen ones. With the choice
after the changes, as around `optax.adamw`, XLA computes the moments twice and copies the old ones.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jax_gpt.kernels.matmul import INNER, product
from jax_gpt.state import Arrays, Plan, Step
from twingpt.backend import OptimizerState, muon
from twingpt.backend.rates import rates
from twingpt.config import OptimizerConfig

FIRST, SECOND = "first_moment", "second_moment"


def put(plan: Plan, config: OptimizerConfig, state: OptimizerState) -> dict[str, Arrays]:
    outline = plan.outline
    taken = {name for group in muon.groups(config, outline) for name in group}
    trained = list(rates(config, outline))  # A bad pattern is refused now, not at the first step.
    names = {FIRST: trained, SECOND: [name for name in trained if name not in taken]}
    zeros = {name: np.broadcast_to(np.float32(0), shape) for name, shape in outline.shapes.items()}
    moments = {
        kind: {n: state.moment(kind, n) if state.moments else zeros[n] for n in own}
        for kind, own in names.items()
    }
    if config.normuon and taken:
        moments[muon.NEURONS] = {n: muon.neuron_moment(outline, n, state) for n in sorted(taken)}
    return {kind: plan.put(tensors) for kind, tensors in moments.items()}


def update(
    plan: Plan, config: OptimizerConfig, moments: dict[str, Arrays], step: Step
) -> tuple[Arrays, dict[str, Arrays]]:
    own = {name: moments[FIRST][name] for name in moments[SECOND]}
    directions, first, second = adamw(config, own, moments[SECOND], step)
    dtype = jnp.bfloat16 if plan.runtime.precision == "bf16" else jnp.float32
    for group in muon.groups(config, plan.outline):
        more, momenta = muon_step(config, {n: moments[FIRST][n] for n in group}, step, dtype)
        directions, first = directions | more, first | momenta
    new = {FIRST: first, SECOND: second}
    for name, moment in moments.get(muon.NEURONS, {}).items():
        directions[name], moved = even_out(directions[name], moment)
        new.setdefault(muon.NEURONS, {})[name] = jnp.where(step.finite, moved, moment)
    for name in directions.keys() - second.keys():
        directions[name] *= muon.update_scale(directions[name].shape)
    changes = {
        name: -step.lr * rate.lr * (directions[name] + rate.weight_decay * step.weights[name])
        for name, rate in rates(config, plan.outline).items()
    }
    return changes, new


def adamw(
    config: OptimizerConfig, first: Arrays, second: Arrays, step: Step
) -> tuple[Arrays, Arrays, Arrays]:
    """The directions, and the new moments."""
    gradients, (beta1, beta2) = {name: step.gradients[name] for name in first}, config.betas
    moved = (
        optax.tree.update_moment(gradients, first, beta1, 1),
        optax.tree.update_moment(gradients, second, beta2, 2),
    )
    first, second = optax.tree.where(step.finite, moved, (first, second))
    mean = optax.tree.bias_correction(first, beta1, step.updates)
    square = optax.tree.bias_correction(second, beta2, step.updates)
    directions = {name: mean[name] / (jnp.sqrt(square[name]) + config.eps) for name in first}
    return directions, first, second


def muon_step(
    config: OptimizerConfig, momenta: Arrays, step: Step, dtype: DTypeLike
) -> tuple[Arrays, Arrays]:
    """For matrices of one shape: the directions and the new momenta. See `twingpt.backend.muon`."""
    names, kept, gradients = list(momenta), config.muon_momentum, step.gradients
    moved = {name: kept * momenta[name] + (1 - kept) * gradients[name] for name in names}
    momenta = optax.tree.where(step.finite, moved, momenta)
    directions = jnp.stack([kept * momenta[name] + (1 - kept) * gradients[name] for name in names])
    matrices = directions.reshape(-1, *directions.shape[-2:])  # A tensor may itself be a stack.
    updates = orthogonalise(matrices, dtype)
    return dict(zip(names, updates.reshape(directions.shape), strict=True)), momenta


def even_out(update: Array, moment: Array) -> tuple[Array, Array]:
    """NorMuon: the evened update, and the neurons' new second moment."""
    squares = jnp.square(update).mean(-1 if moment.shape[-1] == 1 else -2, keepdims=True)
    moment = muon.BETA2 * moment + (1 - muon.BETA2) * squares
    factors = 1 / jnp.maximum(moment, muon.FLOOR)
    before, after = (x.sum((-2, -1), keepdims=True) for x in (squares, squares * factors))
    return update * jnp.sqrt(factors * before / jnp.maximum(after, muon.FLOOR)), moment


def orthogonalise(
    x: Float[Array, "matrices rows columns"], dtype: DTypeLike
) -> Float[Array, "matrices rows columns"]:
    """Newton-Schulz steps, which bring every singular value near 1."""
    a, b, c = muon.COEFFICIENTS
    tall = x.shape[1] > x.shape[2]
    x = x.mT if tall else x
    x = (x / jnp.maximum(jnp.linalg.matrix_norm(x, keepdims=True), muon.EPS)).astype(dtype)

    def iterate(_: Array, x: Array) -> Array:
        gram = product(x, x, INNER)
        return a * x + product(b * gram + c * product(gram, gram), x)

    x = jax.lax.fori_loop(0, muon.STEPS, iterate, x)
    return (x.mT if tall else x).astype(jnp.float32)
