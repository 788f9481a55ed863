"""Held-out loss: the one harness for every model in either backend."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from twingpt.backend import IGNORE, Backend, Batch, Floats, Model
from twingpt.console import progress
from twingpt.data.dataset import checked_ids
from twingpt.data.tokenizer import Tokenizer
from twingpt.errors import UserError
from twingpt.records import Record

MAX_WINDOW = 1024
BLOCKS = 32
"""Neighbouring tokens are not independent, so intervals come from this many stretches of text."""


class Readable(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> NDArray[np.int64]: ...


@dataclass(frozen=True)
class InMemory:
    ids: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        return self.ids[start:stop]


@dataclass(frozen=True)
class Passage:
    """`count` predicted tokens: those that follow the token at `offset`."""

    name: str
    tokens: Readable
    offset: int
    count: int

    @classmethod
    def of(
        cls, name: str, tokens: Readable, offset: int = 0, limit: int | None = None
    ) -> "Passage":
        count = len(tokens) - offset - 1
        if count < 1:
            after = (
                f", so none to predict after --offset {offset:,}" if offset else "; it needs two"
            )
            raise UserError(f"{name} has {len(tokens):,} tokens{after}.")
        return cls(name, tokens, offset, min(count, limit or count))


class HeldOutLoss(Record):
    loss: float
    """Nats a token."""
    ci95: tuple[float, float] | None
    perplexity: float
    bits_per_byte: float | None
    tokens: int
    window: int


def batch_tokens(backend: Backend) -> int:
    """How many tokens to score at once."""
    return backend.info.devices * (2048 if backend.memory is None else 16_384)


def token_losses(
    model: Model, passage: Passage, window: int, tokens_at_once: int
) -> Iterator[tuple[NDArray[np.int32], Floats]]:
    """The targets and their losses, batch by batch, in order.

    Window i reads tokens [iW, (i + 1)W) and predicts each next one, so every token counts once.
    """
    window = min(window, passage.count)
    windows = math.ceil(passage.count / window)
    # All batches have one shape, which is compiled once.
    size = window * math.ceil(windows / math.ceil(windows / max(1, tokens_at_once // window)))
    for done in range(0, passage.count, size):
        start, count = passage.offset + done, min(size, passage.count - done)
        ids = checked_ids(
            passage.tokens.read(start, start + count + 1), model.config.vocab_size, passage.name
        )
        inputs = np.pad(ids[:-1], (0, size - count))
        targets = np.pad(ids[1:], (0, size - count), constant_values=IGNORE)
        scores = model.score(Batch(inputs.reshape(-1, window), targets.reshape(-1, window)))
        yield ids[1:], scores.losses.ravel()[:count]


def mean_loss(model: Model, passage: Passage, window: int, tokens_at_once: int) -> float:
    batches = token_losses(model, passage, window, tokens_at_once)
    return sum(float(losses.sum(dtype=np.float64)) for _, losses in batches) / passage.count


def summarise(
    batches: Iterator[tuple[NDArray[np.int32], Floats]],
    passage: Passage,
    window: int,
    tokenizer: Tokenizer,
) -> HeldOutLoss:
    """Add up nats, tokens and bytes, and divide once."""
    from twingpt.evals.statistics import estimate

    blocks = min(BLOCKS, passage.count)
    nats, tokens, text_bytes, done = np.zeros(blocks), np.zeros(blocks), 0, 0
    for targets, losses in batches:
        block = np.arange(done, done + len(targets)) * blocks // passage.count
        nats += np.bincount(block, losses, blocks)
        tokens += np.bincount(block, minlength=blocks)
        text_bytes += int(tokenizer.byte_lengths[targets[targets < tokenizer.vocab_size]].sum())
        done += len(targets)
    if not np.isfinite(nats).all():
        raise UserError(
            f"The loss on {passage.name} is not finite. The weights hold NaN, or the precision "
            "overflows: try --precision fp32."
        )
    loss = estimate(nats, tokens)
    return HeldOutLoss(
        loss=loss.value,
        ci95=loss.ci95,
        perplexity=math.exp(min(loss.value, 700)),
        bits_per_byte=float(nats.sum()) / math.log(2) / text_bytes if text_bytes else None,
        tokens=passage.count,
        window=window,
    )


def held_out_loss(
    backend: Backend,
    model: Model,
    tokenizer: Tokenizer,
    passage: Passage,
    window: int | None = None,
) -> HeldOutLoss:
    context = model.config.context
    window = window or min(context, MAX_WINDOW)
    if window > context:
        raise UserError(f"--window {window} is longer than the model's context, {context}.")

    def shown() -> Iterator[tuple[NDArray[np.int32], Floats]]:
        with progress("Scoring", passage.count) as advance:
            for targets, losses in token_losses(model, passage, window, batch_tokens(backend)):
                yield targets, losses
                advance(len(targets))

    return summarise(shown(), passage, window, tokenizer)
