"""Training batches as a pure function of the seed and the step, so that a resume needs no state."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from twingpt.backend import Batch
from twingpt.config import Config
from twingpt.data.dataset import Dataset, checked_ids
from twingpt.errors import UserError

MIX_PERIOD = 1000
"""Several sets take turns in a fixed pattern of this many rows."""


class Windows:
    """Window i is tokens [iW, (i + 1)W], and each epoch visits every window once."""

    def __init__(self, data: Dataset, config: Config) -> None:
        self.data, self.config, self.tokens = data, config, data.splits["train"]
        self.count = (len(self.tokens) - 1) // config.window
        if self.count < 1:
            raise UserError(
                f"{data.path} has {len(self.tokens):,} training tokens, but one window needs "
                f"{config.window + 1:,}. Add text, or lower train.window."
            )

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        config = self.config
        epoch, place = divmod(index, self.count)
        if config.train.shuffle:
            place = int(epoch_order(config.train.seed, epoch, self.count)[place])
        tokens = self.tokens.read(place * config.window, (place + 1) * config.window + 1)
        return checked_ids(tokens, config.model.vocab_size, self.data.path)


class Batches:
    def __init__(
        self, datasets: Sequence[Dataset], weights: Sequence[float], config: Config
    ) -> None:
        self.sets = [Windows(data, config) for data in datasets]
        self.size = config.train.batch_size
        # A set's k-th turn falls due at (k + 1/2) / weight, which spreads each one evenly.
        due = [((k + 0.5) / w, n, k) for n, w in enumerate(weights) for k in range(MIX_PERIOD)]
        self.pattern = [(number, turn) for _, number, turn in sorted(due)[:MIX_PERIOD]]
        self.turns = np.bincount([number for number, _ in self.pattern], minlength=len(weights))
        if not self.turns.all():
            raise UserError(f"Each --weight must be at least 1/{MIX_PERIOD} of their sum.")

    def at(self, step: int) -> Batch:
        """The global batch of `step`, which counts from 1."""
        rows = []
        for index in range((step - 1) * self.size, step * self.size):
            period, place = divmod(index, MIX_PERIOD)
            number, turn = self.pattern[place]
            rows.append(self.sets[number][period * int(self.turns[number]) + turn])
        tokens = np.stack(rows)
        return Batch(tokens[:, :-1], tokens[:, 1:])

    def epochs(self, steps: int) -> list[float]:
        """How often that many steps pass over each set."""
        rows = steps * self.size / MIX_PERIOD
        return [rows * int(turns) / s.count for turns, s in zip(self.turns, self.sets, strict=True)]


@lru_cache(maxsize=16)
def epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.int32]:
    order = np.arange(count, dtype=np.int32)
    # RandomState, because NumPy promises that its stream never changes: a run outlives upgrades.
    np.random.RandomState([seed, epoch]).shuffle(order)
    return order
