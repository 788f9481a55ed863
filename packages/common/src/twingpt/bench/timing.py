"""Time several implementations of one task: each in a process of its own, in alternating rounds."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from twingpt.backend.workers import Worker, start_worker
from twingpt.bench.results import LIMIT, Timing
from twingpt.bench.work import Work
from twingpt.system import machine
from twingpt.system.console import note, warn
from twingpt.system.errors import UserError

ROUND_SECONDS = 0.75
"""Short, so that all implementations meet the same load on a shared machine."""
# The processes share the GPU, so JAX must not take it all.
ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

_held: list[Work] = []
"""In a worker: its implementation's work."""


@dataclass(frozen=True)
class Implementation:
    name: str
    build: Callable[[], Work]
    """It is called in the worker."""
    python: str | None = None
    is_baseline: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Measurements:
    timings: list[Timing] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)
    matmul_flops: float | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class _Ready:
    implementation: Implementation
    worker: Worker
    compile_seconds: float
    calls_a_round: int
    rates: list[float] = field(default_factory=list)
    rates_after_pause: list[float] = field(default_factory=list)
    matmul_flops: list[float] = field(default_factory=list)


def measure(
    implementations: Sequence[Implementation],
    rounds: int,
    traces: Path | None,
    on_gpu: bool = False,
    continuous: bool = False,
) -> Measurements:
    """`continuous` is for work that real use repeats without a pause, as training does.

    Each process waits while the others have their turns, and the memory that it has freed goes
    cold. So each of its rounds then starts with calls that are timed apart: two, since JAX
    allocates a queued step's memory while the step before it runs.
    """
    found = Measurements()
    with ExitStack() as stack:
        workers = [
            stack.enter_context(start_worker(one.python, {**ENVIRONMENT, **one.environment}))
            for one in implementations
        ]
        ready = _warmed_up(implementations, workers, on_gpu, found)
        for turn in range(rounds):
            for one in ready[:: -1 if turn % 2 else 1]:
                if continuous:
                    one.rates_after_pause.append(one.worker.call(_rate, min(2, one.calls_a_round)))
                one.rates.append(one.worker.call(_rate, one.calls_a_round))
                one.matmul_flops.append(one.worker.call(_matmul_flops))
        found.matmul_flops = max((median(one.matmul_flops) for one in ready), default=0) or None
        for one in ready:
            name = one.implementation.name
            timing = Timing(
                contender=name,
                is_peer=one.implementation.is_baseline,
                rates=one.rates,
                rates_after_pause=one.rates_after_pause,
                compile_seconds=one.compile_seconds,
                peak_memory=one.worker.call(_peak_memory),
            )
            found.timings.append(timing)
            note(f"  {name}: {timing.rate:,.1f} tokens/s")
            if traces:
                one.worker.call(_trace, traces / name.replace(", ", "-").replace(" ", "-"))
    return found


def _warmed_up(
    implementations: Sequence[Implementation],
    workers: Sequence[Worker],
    on_gpu: bool,
    found: Measurements,
) -> list[_Ready]:
    """On a GPU they compile side by side, since compiling leaves the device idle."""
    with ThreadPoolExecutor(min(machine.cores(), 8 if on_gpu else 4)) as pool:
        builds = [
            pool.submit(worker.call, _build, one.build, on_gpu)
            for one, worker in zip(implementations, workers, strict=True)
        ]
    ready = []
    for one, worker, built in zip(implementations, workers, builds, strict=True):
        try:
            versions, first = built.result()
            first, second = first or worker.call(_first_call), worker.call(_seconds, 1)
        except (UserError, RuntimeError) as error:
            if not one.is_baseline and one.name != LIMIT:
                raise
            found.absent[one.name] = str(error).strip().splitlines()[-1]
            warn(f"{one.name} is left out: {found.absent[one.name]}")
            continue
        calls = max(1, math.floor(ROUND_SECONDS / second))
        ready.append(_Ready(one, worker, max(first - second, 0.0), calls))
        found.versions |= versions
    return ready


def _build(build: Callable[[], Work], first_call: bool) -> tuple[dict[str, str], float | None]:
    _held[:] = [build()]
    return _held[0].versions, _first_call() if first_call else None


def _first_call() -> float:
    machine.reset_peak_memory()  # Making the weights is no part of the work.
    return _seconds(1)


def _seconds(times: int) -> float:
    start = time.perf_counter()
    return _held[0].run(times) or time.perf_counter() - start


def _rate(times: int) -> float:
    return times * _held[0].tokens / _seconds(times)


def _matmul_flops() -> float:
    return _held[0].matmul_flops() if _held[0].matmul_flops else 0.0


def _peak_memory() -> int | None:
    return _held[0].peak_memory()


def _trace(folder: Path) -> None:
    with _held[0].profile(folder):
        _held[0].run(1)
