"""Sequences of unequal length as batches, in few shapes and with little padding."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from twingpt.backend import IGNORE, Batch, Model


@dataclass(frozen=True)
class Example:
    """Tokens, of which the first `given` (one at least) are read but not predicted."""

    ids: list[int]
    given: int

    @property
    def length(self) -> int:
        """As an input: the last token is only a target."""
        return len(self.ids) - 1


@dataclass(frozen=True)
class ExampleScore:
    nats: float
    tokens: int
    all_top: bool
    """Greedy decoding would have written exactly these targets."""


def padded_length(length: int, limit: int) -> int:
    """Multiples of 16 up to 128, then four lengths to each doubling: 20 in all up to 1,024.

    JAX compiles once for each shape, and every backend pays for each padding token.
    """
    grain = max(16, 1 << (length - 1).bit_length() >> 3)
    return min(length + -length % grain, limit)


def ragged_batch(examples: Sequence[Example], limit: int) -> Batch:
    shape = (len(examples), padded_length(max(example.length for example in examples), limit))
    inputs, targets = np.zeros(shape, np.int32), np.full(shape, IGNORE, np.int32)
    for row, example in enumerate(examples):
        inputs[row, : example.length] = example.ids[:-1]
        # By position, never by id: the real end-of-text is a target like any other.
        targets[row, example.given - 1 : example.length] = example.ids[example.given :]
    return Batch(inputs, targets)


def score_examples(
    model: Model,
    examples: Sequence[Example],
    tokens_at_once: int,
    advance: Callable[[float], None] = lambda _: None,
) -> list[ExampleScore]:
    """In the order given. Examples of one padded length go together, in batches of one shape."""
    context, scores = model.config.context, {}
    buckets = defaultdict(list)
    for index, example in enumerate(examples):
        buckets[padded_length(example.length, context)].append(index)
    # The longest first, so that a lack of memory shows at once.
    for length, members in sorted(buckets.items(), reverse=True):
        batches = math.ceil(len(members) / max(1, tokens_at_once // length))
        rows = math.ceil(len(members) / batches)
        for start in range(0, len(members), rows):
            chosen = members[start : start + rows]
            batch = ragged_batch([examples[index] for index in chosen], context).padded(rows)
            scored, counted = model.score(batch), batch.targets != IGNORE
            for row, index in enumerate(chosen):
                scores[index] = ExampleScore(
                    nats=float(scored.losses[row].sum(dtype=np.float64)),
                    tokens=int(counted[row].sum()),
                    all_top=bool(scored.is_top[row, counted[row]].all()),
                )
            advance(len(chosen))
    return [scores[index] for index in range(len(examples))]
