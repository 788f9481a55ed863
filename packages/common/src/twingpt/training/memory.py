"""Arithmetic on memory and disk: a run's needs, and how many sequences fit at once."""

import shutil
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from twingpt.backend import Backend, BackendInfo, micro_batch_rows
from twingpt.backend.naming import Outline
from twingpt.config import Config
from twingpt.system import machine
from twingpt.system.console import size, warn
from twingpt.weights.checkpoint import run_checkpoints

USABLE = 0.75
# Beyond these, a larger micro-batch is no faster.
CPU_TOKENS, GPU_TOKENS = 2048, 65_536
LOGIT_ROWS = 16_384
"""On a GPU, the loss holds the logits of at most this many tokens at a time."""


class Hardware(Protocol):
    """A backend, or the devices of a plan."""

    @property
    def info(self) -> BackendInfo: ...

    @property
    def memory(self) -> int | None: ...


@dataclass(frozen=True)
class Footprint:
    """Bytes on each device. They are estimates, and err on the high side."""

    fixed: int
    """Weights, gradients and moments; on a CPU, also the checkpoint that is being written."""
    per_sequence: int
    logits_per_sequence: int = 0
    most_logits: int = 0
    """One chunk of the loss."""

    def at(self, sequences: int) -> int:
        logits = min(sequences * self.logits_per_sequence, self.most_logits)
        return self.fixed + sequences * self.per_sequence + logits


def footprint(config: Config, backend: Hardware, outline: Outline | None = None) -> Footprint:
    """A user's model is taken to have the activations of the config's own."""
    outline = outline or Outline.of(config.model, config.lora)
    model, train, on_gpu = config.model, config.train, backend.memory is not None
    shards = backend.info.devices if train.sharding == "fsdp" else 1
    item = 2 if backend.info.precision in ("bf16", "fp16") else 4
    # Beside what is at rest: a gradient, its running sum and a cast copy during a step.
    trained, frozen = outline.trained_count, outline.count - outline.trained_count
    fixed = (_at_rest(config) * trained + 4 * frozen) // shards
    fixed += 8 * trained + item % 4 * outline.count
    heads = (model.heads + model.kv_heads) * (model.head_dim + model.value_dim)
    hidden = {"none": 0, "swiglu": 4}.get(model.mlp, 3) * model.mlp_width
    block = 16 * model.width + item * (2 * model.width + 2 * heads + hidden)
    # Without a fused kernel, the scores are kept.
    unfused_attention = model.dropout or outline.standalone
    if unfused_attention or "blocked" in backend.info.attention:
        block += (12 if unfused_attention else 5) * model.heads * config.window
    blocks = block + 4 * model.width * model.layers if train.recompute else block * model.layers
    if train.background_checkpoints and not on_gpu:
        fixed += checkpoint_bytes(config, outline) // backend.info.devices
    fused = outline.fused and not config.code.loss  # A user's loss may ask for all the logits.
    logits = item * model.vocab_size if on_gpu and fused else 0
    unfused = 0 if fused else (12 + item) * model.vocab_size  # Softmax and gradients too.
    return Footprint(
        fixed=fixed,
        per_sequence=config.window * (blocks + 16 * model.width + unfused),
        logits_per_sequence=config.window * logits,
        most_logits=LOGIT_ROWS * logits,
    )


def device_memory(backend: Hardware) -> int:
    return backend.memory or machine.total_memory() // backend.info.devices


def checkpoint_bytes(config: Config, outline: Outline | None = None) -> int:
    outline = outline or Outline.of(config.model, config.lora)
    return _at_rest(config) * (outline.trained_count if config.lora.rank else outline.count)


def _at_rest(config: Config) -> int:
    """Bytes for a parameter: itself, two moments and any average. Muon keeps a little less."""
    return 16 if config.optimizer.ema_decay else 12


def most_checkpoints(config: Config) -> int:
    """The latest few, the best, and one being written."""
    return config.train.keep_checkpoints + 2


def warn_of_shortage(config: Config, backend: Backend, run: Path, outline: Outline) -> None:
    """Warn before training, since the system kills a process that runs out of memory silently."""
    needed = footprint(config, backend, outline).at(micro_batch_size(config, backend, outline))
    copy = checkpoint_bytes(config, outline)
    if needed > (present := device_memory(backend)):
        warn(
            f"this run may need {size(needed)} of memory on each device, which has "
            f"{size(present)}. Lower train.micro_batch_size, or turn on activation checkpointing "
            "with train.recompute=true."
            + (
                f" Setting train.background_checkpoints=false frees {size(copy)} in all."
                if config.train.background_checkpoints and backend.memory is None
                else ""
            )
        )
    if backend.memory is not None and copy > USABLE * (host := machine.total_memory()):
        warn(
            f"each checkpoint is copied to host memory, where it takes {size(copy)} of "
            f"{size(host)}. Use a smaller model, or a machine with more memory."
        )
    needed = copy * (most_checkpoints(config) - len(run_checkpoints(run)))
    if backend.is_leader and needed > (free := shutil.disk_usage(run).free):
        warn(
            f"the checkpoints may need {size(needed)} of disk, but {run} has {size(free)} free. "
            "Free some, or lower train.keep_checkpoints."
        )


def micro_batch_size(config: Config, backend: Hardware, outline: Outline | None = None) -> int:
    """The setting, or for `auto` the most that fit. It depends on the machine, never its load."""
    share = max(config.train.batch_sizes) // backend.info.devices
    limit = config.train.micro_batch_size
    if limit == "auto":
        needs = footprint(config, backend, outline)
        memory = device_memory(backend)
        useful = (CPU_TOKENS if backend.memory is None else GPU_TOKENS) // config.window
        limit = max(1, bisect_right(range(1, useful + 1), USABLE * memory, key=needs.at))
    return micro_batch_rows(share, limit)
