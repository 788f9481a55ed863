"""A benchmark as a table for each task, and a chart."""

from pathlib import Path
from statistics import median

import pandas as pd
from matplotlib.figure import Figure

from twingpt.bench.results import BENCH_FILE, LIMIT, Bench, SpeedComparison, Task, Timing
from twingpt.reports.document import Chart, ReportSection, Table
from twingpt.reports.figures import COLOURS, GREY, figure, label, png
from twingpt.reports.tables import Formats
from twingpt.system.cards import peak_flops
from twingpt.system.console import size

TITLES: dict[Task, str] = {
    "train": "Training: forward, backward, clipping and the update",
    "score": "Scoring",
    "decode": "Greedy decoding after a short prompt",
    "cache": "Decoding 128 tokens after a prompt of 512, with and without the KV cache",
    "loop": "The training loop, around a step that takes no time",
    "prepare": "Preparing text",
}
# The keys are those of `--json`.
HEADINGS = {
    "Subject": "Config",
    "Contender": "Implementation",
    "Peak": "Peak memory",
    "Speed": "Relative speed",
    "Memory": "Relative memory",
    "Compile": "Warm-up",
    "Of matmul": "Utilisation",
    "Of limit": "Share of the limit",
    "After pause": "Speed after a pause",
    "Loop's cost": "Overhead",
}
FORMATS: Formats = {
    "Tokens/s": ",.1f",
    "Range": ",.1f",
    "Speed": lambda ratio: f"{ratio:.2f}x",
    "Memory": lambda ratio: f"{ratio:.2f}x",
    "Peak": size,
    "Compile": lambda seconds: f"{seconds:.0f} s",
    "Of matmul": ".0%",
    "Of limit": ".0%",
    "MFU": ".0%",
    "After pause": ".0%",
    "Loop's cost": ".2%",
}


def bench_section(folder: Path) -> ReportSection:
    bench = Bench.read(folder / BENCH_FILE)
    tables = []
    for task, title in TITLES.items():
        comparisons = [comparison for comparison in bench.races if comparison.task == task]
        if rows := [
            _row(bench, comparison, timing)
            for comparison in comparisons
            for timing in comparison.timings
        ]:
            frame = pd.DataFrame(rows, dtype=object).dropna(axis="columns", how="all")
            notes = [
                f"{name} did not run: {why}" for r in comparisons for name, why in r.absent.items()
            ]
            headings = HEADINGS | ({"Subject": "Text"} if task == "prepare" else {})
            tables.append(Table(task, frame, FORMATS, list(dict.fromkeys(notes)), title, headings))
    machine = {"Device": bench.device, **bench.versions, "--help": f"{bench.help_seconds:.2f} s"}
    notes = [
        "Tokens/s is the median round's, and the range is from the slowest round to the fastest. "
        "Relative speed and memory are divided by those of the fastest baseline. Warm-up is the "
        "extra time of the first call, mostly compilation. Utilisation is the model's FLOP/s as a "
        "share of the best rate of one large matrix product, measured between the same rounds. "
        "The bandwidth limit is the speed of a decoder that only read each matrix once a step."
    ]
    tables.append(Table("machine", pd.DataFrame([machine]), notes=notes, title="The machine"))
    chart = Chart("speed", "Speed relative to the fastest baseline", png(_speed_figure(bench)))
    return ReportSection(f"The benchmark on {bench.device}", tables, [chart])


def _row(bench: Bench, comparison: SpeedComparison, timing: Timing) -> dict[str, object]:
    row: dict[str, object] = {
        "Subject": comparison.subject,
        "Precision": comparison.precision,
        "Batch": comparison.shape and "{} x {}".format(*comparison.shape),
        "Contender": timing.contender,
        "Tokens/s": timing.rate,
        "Range": (min(timing.rates), max(timing.rates)),
    }
    baseline = comparison.baseline
    if comparison.task == "loop":
        return row | {
            "Loop's cost": baseline.rate / timing.rate if baseline and baseline != timing else None
        }
    flops, memory = timing.rate * (comparison.flops_per_token or 0), timing.peak_memory
    peak = peak_flops(bench.device, comparison.precision)
    limit = next((one.rate for one in comparison.timings if one.contender == LIMIT), None)
    if timing.contender == LIMIT:
        return row
    return row | {
        "Speed": baseline and timing.rate / baseline.rate,
        "Peak": memory,
        "Memory": memory / baseline.peak_memory
        if memory and baseline and baseline.peak_memory
        else None,
        "Compile": timing.compile_seconds,
        "Of matmul": flops / comparison.matmul_flops if flops and comparison.matmul_flops else None,
        "Of limit": limit and timing.rate / limit,
        "MFU": flops / peak if flops and peak else None,
        "After pause": median(paused) / timing.rate
        if (paused := timing.rates_after_pause)
        else None,
    }


def _speed_figure(bench: Bench) -> Figure:
    bars = [
        (
            f"{comparison.task} {comparison.subject} {comparison.precision}: {timing.contender}",
            timing,
            baseline.rate,
        )
        for comparison in bench.races
        if comparison.task in ("train", "score", "decode") and (baseline := comparison.baseline)
        for timing in comparison.timings
        if not timing.is_peer and timing.contender != LIMIT
    ]
    made, (panel,) = figure(height=1.2 + 0.28 * len(bars))
    names = list(dict.fromkeys(timing.contender for _, timing, _ in bars))
    for place, (_, timing, mark) in enumerate(bars):
        panel.barh(place, timing.rate / mark, color=COLOURS[names.index(timing.contender)])
        panel.plot([rate / mark for rate in timing.rates], [place] * len(timing.rates), "k.", ms=3)
    panel.axvline(1, color=GREY, linewidth=1)
    panel.set_yticks(range(len(bars)), [label(name) for name, _, _ in bars])
    panel.invert_yaxis()
    panel.set_xlabel("Speed relative to the fastest baseline: the median, and each round")
    return made
