"""Measurements for the benchmark."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jax_gpt.device import Runtime
from jax_gpt.kernels.matmul import product
from twingpt.backend import MATMUL_REPEATS, MATMUL_SIZE
from twingpt.system import machine


@dataclass(frozen=True)
class JaxMeter:
    runtime: Runtime
    device: Any

    def peak_memory(self) -> int | None:
        on_device: int | None = (self.device.memory_stats() or {}).get("peak_bytes_in_use")
        return on_device or machine.peak_memory()

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        with jax.profiler.trace(folder):
            yield

    def matmul_flops(self) -> float:
        runtime, multiply = self.runtime, jax.jit(product)
        size = MATMUL_SIZE["cpu" if runtime.platform == "cpu" else "gpu"]
        with runtime.matmuls(), jax.default_device(self.device):
            x = jax.random.normal(jax.random.key(0), (size, size), runtime.dtype)
            multiply(x, x).block_until_ready()
            start = time.perf_counter()
            for _ in range(MATMUL_REPEATS):
                result = multiply(x, x)
            result.block_until_ready()
        return MATMUL_REPEATS * 2 * size**3 / (time.perf_counter() - start)
