"""The head and the cross-entropy together, so that all logits never exist at once in fp32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jax_gpt.kernels.matmul import TRANSPOSED, wide_product
from jax_gpt.layers import Head
from twingpt.backend import IGNORE, fused_loss_rows

# Logits in one chunk: enough rows to repay reading the head, and on a GPU few, large kernels.
CHUNK_LOGITS = {"cpu": 2**25, "gpu": 2**28}
Scales = tuple[Array, Array | None]
"""Of the cross-entropy, and of the z-loss if there is one."""


def chunk_rows(vocab: int, platform: str) -> int:
    rows = max(1, CHUNK_LOGITS.get(platform, 2**28) // vocab)
    return min(rows, 512) if platform == "cpu" else rows


def token_scores(
    hidden: Float[Array, "tokens width"], head: Head, targets: Int[Array, " tokens"], platform: str
) -> tuple[Float[Array, " tokens"], Bool[Array, " tokens"]]:
    """Each target's loss, and whether it was the top token. Chunks without targets are skipped."""

    def score(part: Array, wanted: Array) -> tuple[Array, Array]:
        return logit_scores(head(part), wanted)

    def skip(_: Array, wanted: Array) -> tuple[Array, Array]:
        return jnp.zeros(wanted.shape), jnp.zeros(wanted.shape, bool)

    order = jnp.argsort(targets == IGNORE, stable=True)
    losses, is_top = jax.lax.map(
        lambda chunk: jax.lax.cond(chunk[1][0] != IGNORE, score, skip, *chunk),
        _chunks(hidden[order], targets[order], chunk_rows(len(head.weight), platform)),
    )
    back = jnp.argsort(order)
    return losses.ravel()[back], is_top.ravel()[back]


def logit_scores(
    logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"]
) -> tuple[Float[Array, " tokens"], Bool[Array, " tokens"]]:
    """The same, from logits."""
    picked = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[:, None], -1)[:, 0]
    return _losses_and_softmax(logits, targets)[0], (picked == logits.max(-1)) & (targets != IGNORE)


def chunked_loss(
    hidden: Float[Array, "tokens width"],
    head: Head,
    targets: Int[Array, " tokens"],
    scale: Float[Array, ""],
    platform: str,
    fused: bool,
    z_scale: Float[Array, ""] | None = None,
    divisor: Float[Array, ""] | float = 1.0,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """`scale` times the summed loss and `z_scale` times the summed z-loss, both over `divisor`.

    Each chunk's gradient is taken while its logits exist. The scales go in here, before any
    rounding to half precision. Tensor cores want a vocabulary in multiples of 128: the rows that
    pad it exist only here, and take no part in the softmax. `fused` keeps fp32 logits out of
    memory, and so can take larger chunks.
    """
    vocab = len(head.weight)
    padding = 0 if platform == "cpu" else -vocab % 128
    rows = chunk_rows(vocab, platform)
    if fused and platform != "cpu":
        rows = fused_loss_rows(vocab + padding, jnp.dtype(head.dtype).itemsize)

    def passes(hidden: Array, table: Any, targets: Array, scales: Scales) -> tuple[Any, Any]:
        padded = Head(table[0].astype(head.dtype), table[1], head.cap, head.dtype)

        def add_chunk(sums: Any, chunk: tuple[Array, Array]) -> tuple[Any, Array]:
            part, wanted = chunk[0].astype(head.dtype), chunk[1]
            kernel = _fused_loss_and_gradient if fused else _loss_and_gradient
            losses, d_logits = kernel(part, padded, wanted, scales, vocab)
            d_bias = None if padded.bias is None else d_logits.sum(0, jnp.float32)
            d_logits = d_logits.astype(head.dtype)
            # The head's gradient is kept transposed: the other way, XLA would copy the logits.
            d_turned = wide_product(part, d_logits, TRANSPOSED)
            d_part = wide_product(d_logits, padded.weight)
            return jax.tree.map(jnp.add, sums, (losses, d_turned, d_bias)), d_part

        zeros = jax.tree.map(jnp.zeros_like, ((scales[0],) * 2, table[0].T, table[1]))
        chunks = _chunks(hidden, targets, rows)
        (totals, d_turned, d_bias), d_parts = jax.lax.scan(add_chunk, zeros, chunks)
        return totals, (d_parts.reshape(-1, hidden.shape[1])[: len(hidden)], (d_turned.T, d_bias))

    def forward(*given: Any) -> tuple[Any, Any]:
        (loss, z_loss), gradients = passes(*given[:-1])
        return (loss / given[-1], z_loss / given[-1]), (gradients, given)

    def backward(saved: Any, d_losses: tuple[Array, Array]) -> Any:
        gradients, (*inputs, (scale, z_scale), divisor) = saved
        d, d_z = (one / divisor for one in d_losses)
        # A plain sum hands both losses the same value. Only another mix needs a second pass.
        if z_scale is None or d_losses[0] is d_losses[1]:
            gradients = jax.tree.map(lambda gradient: gradient * d, gradients)
        else:
            gradients = passes(inputs[0], inputs[1], inputs[2], (d * scale, d_z * z_scale))[1]
        return *gradients, None, None, None

    loss: Any = jax.custom_vjp(lambda *given: forward(*given)[0])
    loss.defvjp(forward, backward)
    table = jax.tree.map(_pad_rows(padding), (head.weight, head.bias))
    losses: tuple[Array, Array] = loss(
        hidden.astype(jnp.float32), table, targets, (scale, z_scale), divisor
    )
    return losses


def _loss_and_gradient(
    part: Float[Array, "rows width"],
    head: Head,
    wanted: Int[Array, " rows"],
    scales: Scales,
    vocab: int,
) -> tuple[tuple[Array, Array], Float[Array, "rows padded_vocab"]]:
    """By hand, since autodiff makes several more passes over the logits."""
    logits, ids = head(part), jnp.arange(len(head.weight))
    losses, log_sums, softmax = _losses_and_softmax(
        jnp.where(ids < vocab, logits, -jnp.inf) if len(ids) > vocab else logits, wanted
    )
    sums, d_logits = _weighted(losses, log_sums, softmax, wanted, scales)
    return sums, d_logits * (1 - (logits / head.cap) ** 2) if head.cap else d_logits


def _fused_loss_and_gradient(
    part: Float[Array, "rows width"],
    head: Head,
    wanted: Int[Array, " rows"],
    scales: Scales,
    vocab: int,
) -> tuple[tuple[Array, Array], Float[Array, "rows padded_vocab"]]:
    """The barriers make XLA store the products and their gradient as they are, in half precision.

    Each of the two passes between them works out the fp32 logits afresh, inside its own kernel.
    """
    ids, places = jnp.arange(len(head.weight)), jnp.maximum(wanted, 0)

    def logits(products: Array, columns: Array | slice = slice(None)) -> Array:
        wide = products.astype(jnp.float32) + (0 if head.bias is None else head.bias[columns])
        return head.cap * jnp.tanh(wide / head.cap) if head.cap else wide

    products = jax.lax.optimization_barrier(jnp.inner(part, head.weight))
    log_sum = jax.nn.logsumexp(jnp.where(ids < vocab, logits(products), -jnp.inf), -1)
    picked = logits(jnp.take_along_axis(products, places[:, None], -1)[:, 0], places)
    products, log_sum = jax.lax.optimization_barrier((products, log_sum))
    again = logits(products)
    softmax = jnp.exp(jnp.where(ids < vocab, again, -jnp.inf) - log_sum[:, None])
    sums, d_logits = _weighted(log_sum - picked, log_sum, softmax, wanted, scales)
    d_logits = d_logits * (1 - (again / head.cap) ** 2) if head.cap else d_logits
    return sums, jax.lax.optimization_barrier(d_logits.astype(products.dtype))


def _weighted(
    losses: Array, log_sums: Array, softmax: Array, wanted: Array, scales: Scales
) -> tuple[tuple[Array, Array], Array]:
    """The two sums, and the gradient of both for the logits."""
    shares, is_target = (
        (wanted != IGNORE) * scales[0],
        jnp.arange(softmax.shape[1]) == wanted[:, None],
    )
    loss, d_logits = (losses * shares).sum(), (softmax - is_target) * shares[:, None]
    if scales[1] is None:
        return (loss, jnp.zeros(())), d_logits
    z_shares = (wanted != IGNORE) * scales[1] * log_sums
    return (loss, (z_shares * log_sums).sum()), d_logits + softmax * (2 * z_shares)[:, None]


def _losses_and_softmax(
    logits: Float[Array, "rows vocab"], wanted: Int[Array, " rows"]
) -> tuple[Float[Array, " rows"], Float[Array, " rows"], Float[Array, "rows vocab"]]:
    """With each row's log-sum-exp between the two."""
    top = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - top)
    total = weights.sum(-1, keepdims=True)
    picked = jnp.take_along_axis(logits, jnp.maximum(wanted, 0)[:, None], -1)
    losses = jnp.where(wanted != IGNORE, (top - picked + jnp.log(total))[:, 0], 0)
    return losses, (top + jnp.log(total))[:, 0], weights / total


def _chunks(hidden: Array, targets: Array, limit: int) -> tuple[Array, Array]:
    """Equal chunks of at most `limit` rows; the last is filled with rows that do not count."""
    count = -(-len(hidden) // limit)
    extra = -len(hidden) % count
    return (
        _pad_rows(extra)(hidden).reshape(count, -1, hidden.shape[1]),
        jnp.pad(targets, (0, extra), constant_values=IGNORE).reshape(count, -1),
    )


def _pad_rows(extra: int) -> Callable[[Array], Array]:
    return lambda x: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1))
