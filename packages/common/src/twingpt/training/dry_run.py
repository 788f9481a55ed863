"""What a run would cost, from arithmetic and a few timed steps. It writes nothing."""

import time
from statistics import median

from twingpt.backend import Batch
from twingpt.console import duration, size
from twingpt.data.batches import Batches
from twingpt.parameters import count
from twingpt.records import Record
from twingpt.training.job import Placement
from twingpt.training.memory import footprint, micro_batch_size
from twingpt.training.pretrain import Pretraining

SECONDS = 3.0


class Forecast(Record):
    backend: str
    parameters: int
    steps: int
    tokens: int
    epochs: list[float]
    """Over each set of data."""
    micro_batch_size: int
    memory_bytes: int
    disk_bytes: int
    tokens_per_second: float
    seconds: float

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Backend     {self.backend}",
                f"Parameters  {self.parameters:,}",
                f"Steps       {self.steps:,} ({self.tokens:,} tokens)",
                f"Epochs      {', '.join(f'{epochs:,.2f}' for epochs in self.epochs)}",
                f"Memory      about {size(self.memory_bytes)} a device beside the framework's own, "
                f"at {self.micro_batch_size} sequences at a time",
                f"Disk        up to {size(self.disk_bytes)} of checkpoints",
                f"Time        about {duration(self.seconds)} of steps, at a measured "
                f"{self.tokens_per_second:,.0f} tokens/s",
            ]
        )


def forecast(plan: Pretraining, placement: Placement) -> Forecast:
    """Times updates of one micro-batch, so a run that accumulates is a little faster than this."""
    job, config = plan.job(), plan.config
    backend = placement.start(config.train)
    rows, needs = micro_batch_size(config, backend), footprint(config, backend)
    trainer = backend.model(config.model, job.initial_weights()).trainer(config.optimizer)
    whole, at_once = job.batch_at(1), rows * backend.info.devices
    batch, times = Batch(whole.inputs[:at_once], whole.targets[:at_once]), list[float]()
    while backend.any(len(times) < 3 or sum(times[1:]) < SECONDS):  # The first step compiles.
        start = time.perf_counter()
        float(trainer.step(batch, 0.0, 0).grad_norm)
        times.append(time.perf_counter() - start)
    rate, tokens = batch.count / median(times[1:]), job.steps * whole.count
    return Forecast(
        backend=str(backend.info),
        parameters=count(config.model),
        steps=job.steps,
        tokens=tokens,
        epochs=Batches(plan.datasets, plan.weights, config).epochs(job.steps),
        micro_batch_size=rows,
        memory_bytes=needs.fixed + rows * needs.per_sequence,
        # The latest few, the best, and one being written; each holds weights and two moments.
        disk_bytes=12 * count(config.model) * (config.train.keep_checkpoints + 2),
        tokens_per_second=rate,
        seconds=tokens / rate,
    )
