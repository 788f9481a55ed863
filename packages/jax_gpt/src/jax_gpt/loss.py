"""The head and the cross-entropy together, so that all logits never exist at once in fp32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jax_gpt.layers import Head
from twingpt.backend import IGNORE

# Logits in one chunk. A CPU wants them near its cache; a GPU wants few, large kernels.
CHUNK_LOGITS = {"cpu": 2**24, "gpu": 2**28}


def chunk_rows(vocab: int, platform: str) -> int:
    return max(1, CHUNK_LOGITS.get(platform, 2**28) // vocab)


def token_scores(
    hidden: Float[Array, "tokens width"], head: Head, targets: Int[Array, " tokens"], platform: str
) -> tuple[Float[Array, " tokens"], Bool[Array, " tokens"]]:
    """Each target's loss, and whether it was the top token. Chunks without targets are skipped."""

    def score(part: Array, wanted: Array) -> tuple[Array, Array]:
        logits = head(part)
        return _losses(logits, wanted), logits.argmax(-1) == wanted

    def skip(_: Array, wanted: Array) -> tuple[Array, Array]:
        return jnp.zeros(wanted.shape), jnp.zeros(wanted.shape, bool)

    order = jnp.argsort(targets == IGNORE, stable=True)
    losses, is_top = jax.lax.map(
        lambda chunk: jax.lax.cond(chunk[1][0] != IGNORE, score, skip, *chunk),
        _chunks(hidden[order], targets[order], chunk_rows(len(head.weight), platform)),
    )
    back = jnp.argsort(order)
    return losses.ravel()[back], is_top.ravel()[back]


def chunked_loss(
    hidden: Float[Array, "tokens width"],
    head: Head,
    targets: Int[Array, " tokens"],
    scale: Float[Array, ""],
    platform: str,
) -> Float[Array, ""]:
    """`scale` times the summed loss. Each chunk's gradient is taken while its logits exist.

    The scale goes in here, before any rounding to half precision. Tensor cores want a vocabulary
    in multiples of 128: the rows that pad it exist only here, and take no part in the softmax.
    """
    vocab = len(head.weight)
    padding = 0 if platform == "cpu" else -vocab % 128

    def chunk_loss(part: Array, table: tuple[Array, Array | None], wanted: Array) -> Array:
        logits = Head(*table, head.cap, head.dtype)(part)
        if padding:
            logits = jnp.where(jnp.arange(vocab + padding) < vocab, logits, -jnp.inf)
        return scale * _losses(logits, wanted).sum()

    def forward(hidden: Array, table: Any) -> tuple[Array, Any]:
        def add_chunk(sums: Any, chunk: tuple[Array, Array]) -> tuple[Any, Array]:
            loss, (d_part, d_table) = jax.value_and_grad(chunk_loss, (0, 1))(
                chunk[0], table, chunk[1]
            )
            return jax.tree.map(jnp.add, sums, (loss, d_table)), d_part

        zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, table))
        chunks = _chunks(hidden, targets, chunk_rows(vocab, platform))
        (total, d_table), d_parts = jax.lax.scan(add_chunk, zeros, chunks)
        return total, (d_parts.reshape(-1, hidden.shape[1])[: len(hidden)], d_table)

    def backward(gradients: Any, d_total: Array) -> Any:
        return jax.tree.map(lambda gradient: gradient * d_total, gradients)

    loss: Any = jax.custom_vjp(lambda hidden, table: forward(hidden, table)[0])
    loss.defvjp(forward, backward)
    table = jax.tree.map(_pad_rows(padding), (head.weight, head.bias))
    total: Array = loss(hidden, table)
    return total


def _losses(
    logits: Float[Array, "rows vocab"], wanted: Int[Array, " rows"]
) -> Float[Array, " rows"]:
    # A comparison, where indexing would make the gradient a scatter that nothing fuses with.
    picked = jnp.where(jnp.arange(logits.shape[1]) == wanted[:, None], logits, 0).sum(-1)
    return jnp.where(wanted != IGNORE, jax.nn.logsumexp(logits, -1) - picked, 0)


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
