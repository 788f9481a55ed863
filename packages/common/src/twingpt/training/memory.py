"""Arithmetic on memory: a run's needs, and how many sequences fit on a device at once."""

from dataclasses import dataclass

from twingpt import machine
from twingpt.backend import Backend, micro_batch_rows
from twingpt.config import Config
from twingpt.parameters import count

USABLE = 0.75
# Beyond these, a larger micro-batch is no faster.
CPU_TOKENS, GPU_TOKENS = 2048, 65_536


@dataclass(frozen=True)
class Footprint:
    """Bytes on each device. They are estimates, and err on the high side."""

    fixed: int
    """Weights, gradients and moments."""
    per_sequence: int


def footprint(config: Config, backend: Backend) -> Footprint:
    model, train, on_gpu = config.model, config.train, backend.memory is not None
    shards = backend.info.devices if train.sharding == "fsdp" else 1
    size = 2 if backend.info.precision in ("bf16", "fp16") else 4
    # Weights and two moments at rest; a gradient, its running sum and a cast copy during a step.
    fixed = count(model) * (12 // shards + 8 + size % 4)
    heads = (model.heads + model.kv_heads) * (model.head_dim + model.value_dim)
    hidden = {"none": 0, "swiglu": 4}.get(model.mlp, 3) * model.mlp_width
    block = 16 * model.width + size * (2 * model.width + 2 * heads + hidden)
    if model.dropout or "XLA" in backend.info.attention:  # No fused kernel: the scores are kept.
        block += (12 if model.dropout else 5) * model.heads * config.window
    blocks = block + 4 * model.width * model.layers if train.recompute else block * model.layers
    logits = 2 * size * model.vocab_size if on_gpu else 0
    return Footprint(fixed, config.window * (blocks + logits + 16 * model.width))


def micro_batch_size(config: Config, backend: Backend) -> int:
    """The setting, or for `auto` the most that fit. It depends on the machine, never its load."""
    devices = backend.info.devices
    share, limit = config.train.batch_size // devices, config.train.micro_batch_size
    if limit == "auto":
        needs = footprint(config, backend)
        memory = backend.memory or machine.total_memory() // devices
        useful = (CPU_TOKENS if backend.memory is None else GPU_TOKENS) // config.window
        limit = max(1, min(useful, int((USABLE * memory - needs.fixed) // needs.per_sequence)))
    return micro_batch_rows(share, limit)
