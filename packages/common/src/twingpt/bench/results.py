"""bench.json: every round of every implementation, with the hardware and the versions."""

from statistics import median
from typing import Literal

from twingpt.system.records import Name, Record, StoredRecord

BENCH_FILE = "bench.json"
LIMIT = "bandwidth limit"
"""Beside the decoders: the tokens a second if a step only read its matrices from memory."""
Task = Literal["train", "score", "decode", "cache", "loop", "prepare"]


class Timing(Record):
    contender: str
    """The implementation's name."""
    is_peer: bool
    """Whether it is a baseline. Ratios are over the fastest baseline of a comparison."""
    rates: list[float]
    """Tokens a second, round by round."""
    rates_after_pause: list[float] = []  # noqa: RUF012
    """In training, of the steps before each round, which follow the other processes' turns."""
    compile_seconds: float
    """How much longer the first call took than a later one."""
    peak_memory: int | None
    """Bytes: of the GPU where one was used, else of the process."""

    @property
    def rate(self) -> float:
        return median(self.rates)


class SpeedComparison(Record):
    """Implementations that did the same work."""

    task: Task
    subject: Name
    """The config, or for `prepare` the text."""
    precision: str | None = None
    shape: tuple[int, int] | None = None
    """Sequences, and tokens a sequence."""
    flops_per_token: float | None = None
    matmul_flops: float | None = None
    """The best rate of one large product in any backend, measured between the rounds."""
    timings: list[Timing]
    absent: dict[str, str] = {}  # noqa: RUF012
    """Implementations that could not run, and why."""

    @property
    def baseline(self) -> Timing | None:
        return max((t for t in self.timings if t.is_peer), key=lambda t: t.rate, default=None)


class Bench(StoredRecord):
    format_version: int = 2
    device: str
    processor: str
    versions: dict[str, str]
    help_seconds: float
    """`twingpt --help`, from start to exit."""
    races: list[SpeedComparison]
