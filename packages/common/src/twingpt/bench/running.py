"""Which comparisons a benchmark makes, and which implementations each one times."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import get_args

from twingpt.backend import BackendInfo, BackendOptions
from twingpt.backend.loader import load_backend
from twingpt.backend.lora import adapted_layers
from twingpt.backend.parameters import count, forward_flops
from twingpt.backend.workers import backend_workers
from twingpt.bench import llama_cpp, work
from twingpt.bench.results import BENCH_FILE, LIMIT, Bench, SpeedComparison, Task
from twingpt.bench.timing import Implementation, measure
from twingpt.bench.work import Baseline
from twingpt.config import Config, ModelConfig
from twingpt.config.loading import (
    PLACEHOLDER_VOCAB_SIZE,
    Settings,
    load_config,
    overridden,
    validated,
)
from twingpt.data.prepare.inputs import PrepareSettings
from twingpt.data.prepare.pipeline import prepare
from twingpt.system import machine
from twingpt.system.console import note, quiet
from twingpt.system.errors import UserError, needs_extra, suggestion
from twingpt.system.files import refuse_occupied
from twingpt.usercode.code import read_code
from twingpt.version import __version__
from twingpt.weights.layouts.huggingface_export import why_inexpressible

TASKS: tuple[Task, ...] = get_args(Task)
# The most tokens of a batch that is timed whole, and how many are timed of a larger one.
CPU_TOKENS, GPU_TOKENS = (2048, 1024), (16_384, 16_384)
DECODED_ROWS = (1, 8)
TRAINING_BYTES, PROCESS_BYTES = 16, 1_300_000_000
"""For each parameter, and for the framework and the activations."""


@dataclass(frozen=True)
class Request:
    configs: Sequence[str]
    tasks: Sequence[str]
    backends: Sequence[str]
    settings: Settings = field(default_factory=dict)
    rounds: int = 5
    compiled_peer: bool = True
    profile: bool = False
    text: Path | None = None
    tokenizer: str | None = None
    device: str = "auto"
    pythons: Mapping[str, str] = field(default_factory=dict)


Entry = tuple[SpeedComparison, list[Implementation]]
"""A comparison that has no timings yet."""


def run_bench(request: Request, out: Path) -> Bench:
    """The record is written after each comparison, in the place of any earlier one."""
    for task in set(request.tasks) - set(TASKS):
        raise UserError(f"There is no task '{task}'. {suggestion(task, TASKS)}")
    validated(BackendOptions, {"device": request.device})
    for source in request.configs:
        config = load_config(source, request.settings, vocab_size=PLACEHOLDER_VOCAB_SIZE)
        adapted_layers(config.model, config.lora)
        if (code := read_code(config.code)) and len(request.backends) == 1:
            code.backend(request.backends[0])
    if not Bench.is_at(out / BENCH_FILE):
        refuse_occupied(out)
    with backend_workers(request.backends, request.pythons) as started:
        found = [one.call(_describe, name, request.device) for name, one in started.items()]
    if len({on_gpu for _, on_gpu in found}) > 1:
        raise UserError("Only one backend finds the GPU. Run `twingpt doctor`, or --device cpu.")
    bench = Bench(
        device=found[0][0].device,
        processor=machine.processor(),
        versions={"twingpt": __version__},
        help_seconds=median(_help_seconds() for _ in range(5)),
        races=[],
    )
    with tempfile.TemporaryDirectory() as scratch:
        precisions = {info.name: info.precision for info, _ in found}
        planned = _Comparisons(request, precisions, found[0][1], Path(scratch))
        for empty, implementations in planned.entries():
            title = "-".join(filter(None, [empty.task, empty.subject, empty.precision]))
            note(title)
            traces = out / "traces" / title if request.profile else None
            ran = measure(
                implementations, request.rounds, traces, planned.on_gpu, empty.task == "train"
            )
            timed = {
                "timings": ran.timings,
                "absent": empty.absent | ran.absent,
                "matmul_flops": ran.matmul_flops,
            }
            races = [*bench.races, empty.model_copy(update=timed)]
            bench = bench.model_copy(
                update={"races": races, "versions": bench.versions | ran.versions}
            )
            bench.write(out / BENCH_FILE)
    return bench


@dataclass(frozen=True)
class _Comparisons:
    request: Request
    precisions: dict[str, str]
    """What `auto` means to each backend."""
    on_gpu: bool
    scratch: Path

    def entries(self) -> Iterator[Entry]:
        for task in (task for task in TASKS if task in self.request.tasks):
            if task == "prepare":
                yield self._prepare()
            elif task == "loop":
                yield from map(self._loop, self.request.backends)
            else:
                for source in self.request.configs:
                    for config in self._configs(task, source):
                        yield from self._model(task, Path(source).stem, config)

    def _configs(self, task: Task, source: str) -> list[Config]:
        """One for each batch size that is timed. The user's own replaces ours."""
        load = partial(load_config, source, vocab_size=PLACEHOLDER_VOCAB_SIZE)
        given = self.request.settings
        sizes = DECODED_ROWS if task == "decode" else [timed_rows(load(given), self.on_gpu)]
        configs = (load(overridden({"train": {"batch_size": rows}}, given)) for rows in sizes)
        return list({config.train.batch_size: config for config in configs}.values())

    def _model(self, task: Task, name: str, loaded: Config) -> Iterator[Entry]:
        request = self.request
        # On a CPU, `loss` and `generate` are timed as they run by default.
        usual = set(self.precisions.values()) if task == "train" or self.on_gpu else {"fp32"}
        asked = loaded.train.precision
        for precision in sorted(usual if asked == "auto" else {asked}):
            config = loaded.changed(train=loaded.train.changed(precision=precision))
            empty = SpeedComparison(task=task, subject=name, precision=precision, timings=[])
            files, adapts = config.code.files, task == "train" and config.lora.rank > 0
            if task in ("train", "score"):
                flops = forward_flops(config.model, config.window) * (3 if task == "train" else 1)
                shape = config.train.batch_size, config.window
                empty = empty.model_copy(
                    update={"flops_per_token": None if files or adapts else flops, "shape": shape}
                )
            # A backend whose own choice is fp32 gains nothing from half precision here.
            names = [
                b for b in request.backends if precision in (asked, "fp32", self.precisions[b])
            ]
            if files:
                absent = {b: f"the config has no code.{b}" for b in names if b not in files}
                absent |= {"The baselines": "they cannot run your code"} if task != "cache" else {}
                names = [name for name in names if name in files]
                empty = empty.model_copy(update={"absent": absent})
            if adapts:
                empty = empty.model_copy(update={"absent": {"The baselines": "they have no LoRA"}})
            if not names:
                continue
            ours = [self._ours(backend, backend, task, config) for backend in names]
            ours += [] if files or adapts or task == "cache" else self._baselines(task, config)
            if task != "cache":
                yield self._decoding(config, empty, ours) if task == "decode" else (empty, ours)
                continue
            for one in ours:
                label = f"{one.name}, no cache"
                yield (
                    empty,
                    [one, self._ours(label, one.name, "uncached", config, is_baseline=True)],
                )

    def _decoding(
        self, config: Config, empty: SpeedComparison, timed: list[Implementation]
    ) -> Entry:
        """With the limit that memory sets, and on a CPU with llama.cpp."""
        absent, shape = empty.absent, (config.train.batch_size, work.decoding(config, "decode")[1])
        if not config.code.files:
            reason = "it is timed on a CPU only" if self.on_gpu else llama_cpp.why_absent(config)
            if reason:
                absent = absent | {"llama.cpp": reason}
            else:
                build = partial(llama_cpp.llama_cpp_work, config, self.scratch)
                timed = [*timed, Implementation("llama.cpp", build, is_baseline=True)]
            reading = partial(_reading_work, config, self.on_gpu)
            timed = [*timed, Implementation(LIMIT, reading, self.request.pythons.get("torch"))]
        return empty.model_copy(update={"absent": absent, "shape": shape}), timed

    def _ours(
        self, name: str, backend: str, task: str, config: Config, is_baseline: bool = False
    ) -> Implementation:
        build = partial(work.model_work, task, config, backend, self.request.device)
        return Implementation(name, build, self.request.pythons.get(backend), is_baseline)

    def _baselines(self, task: Task, config: Config) -> Iterator[Implementation]:
        if reason := why_inexpressible(config.model):
            note(f"No baseline: {reason}")
            return
        on_cpu, compiles = not self.on_gpu, task == "train" and self.request.compiled_peer
        nano = task == "train" and fits_nanogpt(config.model)
        forms = [
            (True, "transformers", Baseline()),
            (on_cpu, "transformers, our allocator", Baseline(allocator=True)),
            (compiles, "transformers, compiled", Baseline(compiled=True, allocator=on_cpu)),
            (nano and (on_cpu or not compiles), "nanoGPT-style", Baseline(True, allocator=on_cpu)),
            (nano and compiles, "nanoGPT-style, compiled", Baseline(True, True, on_cpu)),
        ]
        wanted = {name: baseline for applies, name, baseline in forms if applies}
        if on_cpu and task == "train":
            wanted = fitting_in_memory(wanted, config.model, len(self.request.backends))
        for name, baseline in wanted.items():
            build = partial(_baseline_work, task, config, self.on_gpu, baseline)
            environment = {} if baseline.allocator else {"GLIBC_TUNABLES": ""}
            yield Implementation(name, build, self.request.pythons.get("torch"), True, environment)

    def _loop(self, backend: str) -> Entry:
        with quiet():
            data = prepare([], self.scratch / "embedded").path
        config = load_config("demo", vocab_size=PLACEHOLDER_VOCAB_SIZE)
        build = partial(work.loop_work, config, data, backend, self.request.device)
        return SpeedComparison(task="loop", subject="demo", timings=[]), [
            Implementation(f"{backend}, loop alone", build, self.request.pythons.get(backend)),
            self._ours(f"{backend}, bare step", backend, "train", config, is_baseline=True),
        ]

    def _prepare(self) -> Entry:
        text, settings = self.request.text, PrepareSettings(tokenizer=self.request.tokenizer)
        inputs = [text] if text else []
        with quiet():
            data = prepare(inputs, self.scratch / "text", settings).path
        return SpeedComparison(task="prepare", subject=text.name if text else "sotu", timings=[]), [
            Implementation("prepare", partial(work.prepare_work, inputs, data, False)),
            Implementation(
                "encode_batch_fast", partial(work.prepare_work, inputs, data, True), None, True
            ),
        ]


def _describe(name: str, device: str) -> tuple[BackendInfo, bool]:
    backend = load_backend(name, device=device, precision="auto")
    return backend.info, backend.memory is not None


def fits_nanogpt(model: ModelConfig) -> bool:
    """GPT-2's architecture, with either GELU, any of its biases, and a tied or untied head."""
    free = {"vocab_size", "context", "width", "layers", "heads", "mlp_width", "norm_eps", "dropout"}
    free |= {"tied", "init", "embedding_init", "zero_outputs", "bias", "norm_bias", "mlp_bias"}
    free |= {"qkv_bias", "attention_output_bias", "rope_base", "mlp"}
    even = model.heads * model.head_dim == model.width
    return even and "gelu" in model.mlp and model == ModelConfig(**model.model_dump(include=free))


def fitting_in_memory(
    baselines: Mapping[str, Baseline], model: ModelConfig, ours: int
) -> dict[str, Baseline]:
    """All processes hold their training state at once. The likely fastest baselines stay."""
    each = TRAINING_BYTES * count(model) + PROCESS_BYTES
    room = max(1, machine.total_memory() // each - ours)
    ranked = sorted(baselines, key=lambda name: baselines[name].compiled)
    for name in ranked[:-room]:
        note(f"Leaving out the baseline '{name}', since there is no memory for another process.")
    return {name: baseline for name, baseline in baselines.items() if name in ranked[-room:]}


def timed_rows(config: Config, on_gpu: bool) -> int:
    """The config's own batch where that is small, or else what keeps a step short."""
    most, usual = GPU_TOKENS if on_gpu else CPU_TOKENS
    rows, window = config.train.batch_size, config.window
    return rows if rows * window <= most else max(1, usual // window)


def _baseline_work(task: Task, config: Config, on_gpu: bool, baseline: Baseline) -> work.Work:
    with needs_extra("torch", "The baseline"):
        from twingpt.bench.baselines import baseline_work
    return baseline_work(task, config, on_gpu, baseline)


def _reading_work(config: Config, on_gpu: bool) -> work.Work:
    with needs_extra("torch", "The bandwidth limit"):
        from twingpt.bench.baselines import reading_work
    return reading_work(config, on_gpu)


def _help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "twingpt", "--help"], capture_output=True, check=True)
    return time.perf_counter() - start
