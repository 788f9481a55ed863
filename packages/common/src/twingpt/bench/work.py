"""What is timed. Each implementation builds one `Work`, in a process of its own."""

import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from twingpt.backend import Backend, Batch, Model, Trainer, training_options
from twingpt.backend.loader import load_backend
from twingpt.backend.lora import NO_LORA
from twingpt.config import Config
from twingpt.data.prepare.inputs import PrepareSettings, gather
from twingpt.data.prepare.pipeline import prepare
from twingpt.data.shards.dataset import SPLITS, open_dataset
from twingpt.scoring.generation import Sampling, bucket, generate
from twingpt.system import machine
from twingpt.system.console import quiet
from twingpt.training.loop import train
from twingpt.training.memory import micro_batch_size
from twingpt.training.placement import Placement
from twingpt.training.pretrain import Pretraining
from twingpt.training.state import open_run
from twingpt.usercode.code import read_code

NEW_TOKENS, BATCHED_TOKENS, SHORT_PROMPT, LONG_PROMPT = 128, 32, 8, 512
UNCACHED_STRIDE = 16
"""Without a cache, only one token in this many is made: each costs a whole forward pass."""
LR = 1e-4


@dataclass(frozen=True)
class Work:
    run: Callable[[int], float | None]
    """Do it that many times, and wait for the device. It may return the seconds that count."""
    tokens: int
    """Each time."""
    versions: dict[str, str] = field(default_factory=dict)
    peak_memory: Callable[[], int | None] = machine.peak_memory
    profile: Callable[[Path], AbstractContextManager[object]] = nullcontext
    matmul_flops: Callable[[], float] | None = None


@dataclass(frozen=True)
class Baseline:
    """transformers' model, or one in nanoGPT's style."""

    nanogpt_style: bool = False
    compiled: bool = False
    allocator: bool = False
    """With the settings for glibc's allocator that twingpt's own command uses on a CPU."""


def repeated(once: Callable[[], object]) -> Callable[[int], None]:
    def run(times: int) -> None:
        for _ in range(times):
            once()

    return run


def random_batch(config: Config) -> Batch:
    shape = (config.train.batch_size, config.window + 1)
    ids = np.random.default_rng(0).integers(config.model.vocab_size, size=shape, dtype=np.int32)
    return Batch(ids[:, :-1], ids[:, 1:])


def decoding(config: Config, task: str) -> tuple[list[list[int]], int]:
    """The prompts, and how many tokens to add to each. Both shrink to fit a short context."""
    model, rows = config.model, config.train.batch_size if task == "decode" else 1
    length = min(SHORT_PROMPT if task == "decode" else LONG_PROMPT, model.context // 2)
    prompts = np.arange(rows * length).reshape(rows, length) % model.vocab_size
    return prompts.tolist(), min(NEW_TOKENS if rows == 1 else BATCHED_TOKENS, model.context // 2)


def model_work(task: str, config: Config, name: str, device: str) -> Work:
    """`task` is train, score, decode, cache or uncached."""
    backend = load_backend(name, device=device, **training_options(config.train))
    lora = config.lora if task == "train" else NO_LORA  # A tuned model is used merged.
    model = backend.model(config.model, None, read_code(config.code), lora=lora)
    batch = random_batch(config)
    (prompts, new), tokens = decoding(config, task), batch.count
    if task == "train":
        trainer = model.trainer(
            config.optimizer, None, micro_batch_size(config, backend, model.outline)
        )
        run = _steps(trainer, batch)
    elif task == "score":
        run = repeated(lambda: model.score(batch))
    elif task == "uncached":
        start = len(prompts[0])
        lengths = range(start + min(UNCACHED_STRIDE, new) // 2, start + new, UNCACHED_STRIDE)
        run, tokens = repeated(lambda: _uncached(model, lengths)), len(lengths)
    else:
        run = repeated(lambda: generate(model, prompts, Sampling(max_new_tokens=new)))
        tokens = len(prompts) * new
    meter = backend.meter
    matmul = meter.matmul_flops if task in ("train", "score") else None
    return Work(run, tokens, backend.info.versions, meter.peak_memory, meter.profile, matmul)


def _steps(trainer: Trainer, batch: Batch) -> Callable[[int], None]:
    def run(times: int) -> None:
        float([trainer.step(batch, LR, 0) for _ in range(times)][-1].grad_norm)

    return run


def _uncached(model: Model, lengths: range) -> None:
    capacity = min(bucket(lengths[-1]), model.config.context)
    decoder = model.decoder(1, capacity)
    for length in lengths:
        decoder.prefill(np.zeros((1, capacity), np.int32), np.array([length], np.int32))


def loop_work(config: Config, data: Path, name: str, device: str) -> Work:
    """The shared loop around a step that takes no time: all that it can add to a real step."""
    quick = config.train.changed(eval_every=0, checkpoint_every=0, steps=10**6, phases=())
    spec = Pretraining(config.changed(train=quick), [open_dataset(data)], [1.0]).spec()
    backend: Any = _Idle(Placement(name, device).start(quick))

    def run(times: int) -> float:
        starts = []

        def batch_at(step: int) -> Batch:
            starts.append(time.perf_counter())
            return spec.batch_at(step)

        with (
            tempfile.TemporaryDirectory() as out,
            quiet(),
            open_run(replace(spec, batch_at=batch_at), backend, Path(out)) as state,
        ):
            train(state, times + 2)
        return starts[-1] - starts[1]

    return Work(run, quick.batch_size * config.window)


class _Idle:
    """Passes for a backend, its model and its trainer. Only the first step is really made."""

    def __init__(self, real: Backend | Model | Trainer) -> None:
        self.real: Any = real
        self.stats: Any = None

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.real, name)
        return (lambda *given: _Idle(found(*given))) if name in ("model", "trainer") else found

    def step(self, *given: object) -> Any:
        if self.stats is None:
            self.stats = self.real.step(*given)
            float(self.stats.grad_norm)  # It may still be running, and is not the loop's time.
        return self.stats


def prepare_work(inputs: list[Path], prepared: Path, bare: bool) -> Work:
    """`prepared` is what `prepare` makes of `inputs`: it gives the tokenizer and the count."""
    data, settings = open_dataset(prepared), PrepareSettings(tokenizer=str(prepared))
    tokens = sum(map(data.manifest.tokens, SPLITS))
    if not bare:

        def whole() -> None:
            with tempfile.TemporaryDirectory(dir=prepared.parent) as out, quiet():
                prepare(inputs, Path(out), settings)

        return Work(repeated(whole), tokens)
    (corpus,) = gather(inputs, {}, prepared, settings).texts.values()
    texts = ["".join(document) for document in corpus.documents(lambda _: None)]

    def encode() -> None:
        inner = open_dataset(prepared).tokenizer.inner  # Afresh, since it keeps a cache of words.
        for start in range(0, len(texts), 1000):
            inner.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)

    return Work(repeated(encode), tokens)
