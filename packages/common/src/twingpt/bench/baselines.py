"""What users run today: another model of the same shape, with fused AdamW in a plain loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from twingpt.backend import micro_batch_rows
from twingpt.backend.parameters import forward_flops, initial_weights
from twingpt.bench.nanogpt_style import NanoStyleGPT
from twingpt.bench.work import LR, Baseline, Work, decoding, random_batch
from twingpt.config import Config
from twingpt.system import machine
from twingpt.system.allocator import keep_freed_memory
from twingpt.system.errors import needs_extra

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def baseline_work(task: str, config: Config, on_gpu: bool, baseline: Baseline) -> Work:
    if baseline.allocator:
        keep_freed_memory()
    device, precision = "cuda" if on_gpu else "cpu", config.train.precision
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    model, versions = _model(config, baseline)
    model.to(device).train(task == "train")
    forward = torch.compile(model) if baseline.compiled else model
    batch, (prompts, new) = random_batch(config), decoding(config, task)
    limit = config.train.micro_batch_size
    rows = micro_batch_rows(len(batch.inputs), None if limit == "auto" else limit)
    inputs, targets = (
        torch.tensor(ids, device=device).long().split(rows) for ids in (batch.inputs, batch.targets)
    )
    optimizer = torch.optim.AdamW(model.parameters(), LR, config.optimizer.betas, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")

    def autocast() -> torch.autocast:
        return torch.autocast(device, HALF.get(precision), enabled=precision in HALF)

    def losses() -> Iterator[torch.Tensor]:
        for ids, wanted in zip(inputs, targets, strict=True):
            with autocast():
                if baseline.nanogpt_style:
                    loss = forward(ids, wanted)
                else:
                    loss = forward(ids, labels=ids, use_cache=False).loss
            yield loss / len(inputs)

    def train() -> None:
        for loss in losses():
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip or torch.inf)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    def score() -> None:
        sum(losses())

    def decode() -> None:
        with autocast():
            ids = torch.tensor(prompts, device=device)
            model.generate(ids, do_sample=False, min_new_tokens=new, max_new_tokens=new)

    def run(times: int) -> None:
        with torch.set_grad_enabled(task == "train"):
            for _ in range(times):
                {"train": train, "decode": decode, "score": score}[task]()
        if on_gpu:
            torch.cuda.synchronize()

    memory = torch.cuda.max_memory_allocated if on_gpu else machine.peak_memory
    tokens = len(prompts) * new if task == "decode" else batch.count
    return Work(run, tokens, versions, memory, _profile)


def reading_work(config: Config, on_gpu: bool) -> Work:
    """Read as many bytes as a decoding step's matrices hold, and do next to nothing with them."""
    item = 2 if config.train.precision in HALF else 4
    size = int(forward_flops(config.model, 0)) // 2 * item
    weights = torch.ones(size // 4, device="cuda" if on_gpu else "cpu")

    def run(times: int) -> None:
        float([weights.sum() for _ in range(times)][-1])

    return Work(run, config.train.batch_size, peak_memory=lambda: None)


def _model(config: Config, baseline: Baseline) -> tuple[Any, dict[str, str]]:
    weights = initial_weights(config.model, 0)
    if baseline.nanogpt_style:
        return NanoStyleGPT(config.model, weights), {"torch": str(torch.__version__)}
    with needs_extra("hf", "The transformers baseline"):
        import transformers

        from twingpt.weights.transformers_model import transformers_model
    transformers.logging.set_verbosity_error()
    return transformers_model(config.model, weights), {"transformers": transformers.__version__}


@contextmanager
def _profile(folder: Path) -> Iterator[None]:
    with torch.profiler.profile(
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder))
    ):
        yield
