"""Run the GPU tests side by side, then a short benchmark, and write one record of both.

It ends within nine minutes. What has not finished by then is recorded as not finished.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from twingpt.bench.results import BENCH_FILE, Bench
from twingpt.system import machine
from twingpt.system.errors import UserError
from twingpt.system.records import StoredRecord
from twingpt.version import __version__

ROOT = Path(__file__).resolve().parent.parent
TEST_SHARE, SECONDS_TO_STOP, MOST_WORKERS = 0.55, 10, 16
OUTCOMES_VARIABLE, MESSAGE_LENGTH = "TWINGPT_TEST_OUTCOMES", 2000


class GpuRecord(StoredRecord):
    twingpt: str = __version__
    commit: str
    seconds: float
    tests: dict[str, str]
    """Each test that ended: `passed`, or `failed` or `skipped` with its message."""
    tests_finished: bool
    bench: Bench | None
    """The comparisons that ended."""
    bench_finished: bool


def run_until(deadline: float, arguments: list[str], environment: dict[str, str]) -> int | None:
    """The exit code, or None if it had to be stopped."""
    process = subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        start_new_session=True,
    )
    try:
        return process.wait(max(0, deadline - SECONDS_TO_STOP - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP - 1)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def pytest_runtest_logreport(report: Any) -> None:
    """A pytest hook. Each outcome is written at once, so that stopping pytest loses none."""
    if report.when == "call" or not report.passed:
        detail = "" if report.passed else f": {report.longreprtext[-MESSAGE_LENGTH:]}"
        outcome = report.outcome + detail.replace(str(Path.home()), "~")
        with Path(os.environ[OUTCOMES_VARIABLE]).open("a") as file:
            file.write(json.dumps({report.nodeid.partition("::")[2]: outcome}) + "\n")


def outcomes(report: Path) -> dict[str, str]:
    lines = report.read_text().splitlines() if report.exists() else []
    return {name: outcome for line in lines for name, outcome in json.loads(line).items()}


def commit() -> str:
    with suppress(OSError):
        asked = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(asked, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    parser.add_argument("--python", metavar="jax=PATH", help="JAX's own interpreter")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu: a rehearsal")
    parser.add_argument("--minutes", type=float, default=9)
    given, start = parser.parse_args(), time.monotonic()
    if given.device == "gpu" and not machine.has_nvidia_driver():
        raise UserError("There is no NVIDIA driver here. To rehearse on the CPU, add --device cpu.")
    GpuRecord.is_at(given.out)
    environment = {"TWINGPT_TEST_DEVICE": given.device, "OMP_NUM_THREADS": "1"}
    if given.python:
        environment["TWINGPT_TEST_JAX_PYTHON"] = given.python.removeprefix("jax=")
    with tempfile.TemporaryDirectory() as scratch:
        report, folder = Path(scratch, "tests.jsonl"), Path(scratch, "bench")
        pytest = ["pytest", "tests/test_gpu.py", "--dist", "load", "--maxschedchunk", "1"]
        pytest += ["-n", str(min(machine.cores(), MOST_WORKERS)), "-p", "evals.gpu_record"]
        environment[OUTCOMES_VARIABLE] = str(report)
        tested = run_until(start + 60 * given.minutes * TEST_SHARE, pytest, environment)
        configs = (
            ["gpt2-124m", "scalable"] if given.device == "gpu" else ["tiny", "--no-compiled-peer"]
        )
        bench = ["twingpt", "bench", *configs, "--task", "train", "--task", "decode"]
        bench += ["--rounds", "2", "--device", given.device, "--out", str(folder)]
        bench += ["--python", given.python] if given.python else []
        timed = run_until(start + 60 * given.minutes, bench, {})
        record = GpuRecord(
            commit=commit(),
            seconds=round(time.monotonic() - start),
            tests=outcomes(report),
            tests_finished=tested is not None,
            bench=Bench.read(folder / BENCH_FILE) if (folder / BENCH_FILE).exists() else None,
            bench_finished=timed == 0,
        )
    given.out.parent.mkdir(parents=True, exist_ok=True)
    record.write(given.out)
    passed = list(record.tests.values()).count("passed")
    print(f"{passed} of {len(record.tests)} tests passed. The record is in {given.out}.")
    if None in (tested, timed):
        print("Time ran out before everything had run. Allow more with --minutes.")
    sys.exit(1 if tested or timed or not passed else 0)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
