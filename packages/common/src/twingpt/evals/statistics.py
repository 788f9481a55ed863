"""Means with 95% intervals, and paired differences, over independent units.

A unit is a block of text or a test row. It carries a total (nats, or a score) and a weight
(tokens, bytes, or 1), and the estimate is the sum of totals over the sum of weights.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from twingpt.records import Record

RESAMPLES = 2000


class Estimate(Record):
    value: float
    ci95: tuple[float, float] | None
    """None where a single unit leaves the spread unknown."""


def estimate(totals: ArrayLike, weights: ArrayLike | None = None, level: float = 0.95) -> Estimate:
    """The weighted mean, within Student's t times its bootstrap standard error.

    Bootstrap percentiles alone are too narrow at the few dozen units that evals have. For a
    paired difference, pass the differences of the totals, unit by unit.
    """
    sums = np.asarray(totals, np.float64)
    sizes = np.ones_like(sums) if weights is None else np.asarray(weights, np.float64)
    value, units = float(sums.sum() / sizes.sum()), len(sums)
    if units < 2:
        return Estimate(value=value, ci95=None)
    resampled = stats.bootstrap(
        (sums, sizes),
        _ratio,
        paired=True,
        n_resamples=RESAMPLES,
        batch=200,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    error = float(resampled.standard_error) * math.sqrt(units / (units - 1))
    margin = float(stats.t.ppf((1 + level) / 2, units - 1)) * error
    return Estimate(value=value, ci95=(value - margin, value + margin))


def _ratio(
    sums: NDArray[np.float64], sizes: NDArray[np.float64], axis: int = -1
) -> NDArray[np.float64]:
    return np.asarray(sums.sum(axis) / sizes.sum(axis))
