"""The sizes of activations, logits, gradients and updates. Measuring them changes no step."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Bool, Float, Int

from jax_gpt.attention import Attention
from jax_gpt.model import GPT
from jax_gpt.optim import sums_of_squares
from jax_gpt.sharding import WHOLE, fetch
from jax_gpt.state import Arrays, Plan
from jax_gpt.tracing import first_floats, wrap_call
from twingpt.backend import Ids, diagnostics
from twingpt.backend.diagnostics import CHUNK, Activations, Norms, layer_of, layers

Real = Bool[Array, "batch time"]


def activations(plan: Plan, weights: Arrays, tokens: Ids, real: diagnostics.Real) -> Activations:
    """Every device makes the same pass."""
    with plan.runtime.matmuls():
        found = _activations(plan, weights, *(plan.world.put(x, WHOLE) for x in (tokens, real)))
    sizes, scores, top = jax.tree.map(float, jax.device_get(found))
    return Activations(dict(sizes), dict(scores), top)


@partial(jax.jit, static_argnames="plan")
def _activations(plan: Plan, weights: Arrays, tokens: Array, real: Real) -> Any:
    mesh, on_device = plan.world.mesh, partial(_one_pass, plan)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=WHOLE, out_specs=WHOLE, check_vma=False)
    return mapped(weights, tokens, real)


def _one_pass(
    plan: Plan, weights: Arrays, tokens: Int[Array, "batch time"], real: Real
) -> tuple[Arrays, Arrays, Float[Array, ""]]:
    model, names, trace = plan.module(weights), layers(plan.outline), get_opaque_trace_state()
    sizes, scores = OrderedDict[str, Array](), OrderedDict[str, Array]()  # JAX sorts a dict.

    def keep(found: Arrays, name: str, value: Array) -> None:
        if get_opaque_trace_state() == trace:  # No value can leave a user's scan or remat.
            found[name] = jnp.maximum(found.get(name, value), value)  # A layer may run twice.

    def ended(name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (x := first_floats(output := call(*args, **kwargs))) is not None:
            keep(sizes, name, _rms(x, real))
        return output

    def watched(name: str, attend: Callable[..., Array], *given: Any) -> Array:
        keep(scores, name, _attention_logit(real, *given))
        return attend(*given)

    for parts, module in list(nnx.iter_modules(model)):
        path = ".".join(map(str, parts))
        if isinstance(module, GPT):
            module.recompute = False
        if path in names and callable(module):
            wrap_call(module, partial(ended, names[path]))
        if isinstance(module, Attention):
            attend = partial(watched, names.get(layer_of(f"{path}."), path), module.attend)
            module.attend, module.attend_in_window = nnx.static(attend), None
    if plan.outline.fused:
        hidden, head = model.hidden(tokens).reshape(real.size, -1), model.output_head()
        tops = jax.lax.map(lambda row: jnp.abs(head(row)).max(), hidden, batch_size=CHUNK)
    else:
        tops = jnp.abs(plan.network.logits(model, tokens)).max(-1).ravel()
    return sizes, scores, tops.max(where=real.ravel(), initial=0)


def _rms(x: Array, real: Real) -> Float[Array, ""]:
    squares = jnp.square(x.astype(jnp.float32))
    if x.shape[:2] not in (real.shape, (1, real.shape[1])):
        return jnp.sqrt(squares.mean())
    means = jnp.broadcast_to(squares.reshape(*x.shape[:2], -1).mean(-1), real.shape)
    return jnp.sqrt(means.mean(where=real))


def _attention_logit(
    real: Real, q: Array, k: Array, _v: Array, _rate: float, _key: Any, bias: Array | None = None
) -> Float[Array, ""]:
    """The arguments after `real` are those of `attend`."""
    time, count = q.shape[1], k.shape[1]
    keys = jnp.repeat(k.astype(jnp.float32), q.shape[2] // k.shape[2], 2) * q.shape[3] ** -0.5

    def of_query(at: Array) -> Array:
        scores = jnp.einsum("bhd,bkhd->bhk", q[:, at].astype(jnp.float32), keys)
        if bias is not None:
            scores += bias[:, :, at]
        visible = (jnp.arange(count) <= at + count - time)[None, None] & real[:, at][:, None, None]
        return jnp.where(visible, scores, -jnp.inf).max()

    top: Array = jax.lax.map(of_query, jnp.arange(time), batch_size=CHUNK).max()
    return top


@jax.jit
def copied(weights: Arrays) -> Arrays:
    """A step donates the arrays that it is given."""
    return jax.tree.map(jnp.copy, weights)  # type: ignore[no-any-return]


def norms(gradients: Float[Array, " tensors"], before: Arrays, after: Arrays) -> dict[str, Norms]:
    """From the norms of a step's gradients, and the weights on either side of it."""
    columns = fetch(gradients), *np.sqrt(fetch(_squares(before, after)))
    rows = np.stack(columns, 1).tolist()
    return {name: Norms(*row) for name, row in zip(sorted(before), rows, strict=True)}


@jax.jit
def _squares(before: Arrays, after: Arrays) -> Float[Array, "2 tensors"]:
    changes = {name: after[name] - old for name, old in before.items()}
    return jnp.stack([sums_of_squares(before), sums_of_squares(changes)])
