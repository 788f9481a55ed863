"""Which devices and precision to use."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_gpt.sharding import World
from twingpt.backend import BackendOptions
from twingpt.backend.switches import fall_back_to_cpu, precision_on, residual_precision, switched_on
from twingpt.config import ResidualPrecision, Switch
from twingpt.system import machine
from twingpt.system.files import cache_folder

HALF = {"bf16": jnp.bfloat16, "fp16": jnp.float16}
MEMORY_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# XLA would time many Triton forms of each matrix product as it compiles, and none beats cuBLAS.
GPU_FLAGS = "--xla_gpu_enable_triton_gemm=false"


@dataclass(frozen=True)
class Runtime:
    platform: str
    precision: str
    cudnn: bool
    recompute: bool
    residual_precision: ResidualPrecision = "fp32"
    fused_loss: bool = False
    fused_qkv: bool = False

    @property
    def dtype(self) -> DTypeLike:
        """Of the matrix products."""
        dtype: DTypeLike = HALF.get(self.precision, jnp.float32)
        return dtype

    @property
    def attention(self) -> str:
        return "cuDNN" if self.cudnn else "blocked causal (XLA)"

    def matmuls(self) -> AbstractContextManager[None]:
        """Forbid TF32, JAX's default on a GPU, where fp32 was asked for. It acts when tracing."""
        exact = self.precision == "fp32" and self.platform != "cpu"
        setting: AbstractContextManager[None] = jax.default_matmul_precision(
            "highest" if exact else None
        )
        return setting


def prepare_process(options: BackendOptions) -> None:
    """Settings that JAX reads once, when it first looks for devices. The user's own ones win."""
    if not any(variable in os.environ for variable in MEMORY_VARIABLES):
        os.environ[MEMORY_VARIABLES[0]] = "0.92"  # JAX's own default leaves a quarter unused.
    if options.device != "cpu" and machine.has_nvidia_driver():
        os.environ.setdefault("XLA_FLAGS", GPU_FLAGS)
    if (options.devices or 1) > 1 and jax.config.jax_num_cpu_devices == -1:  # type: ignore[attr-defined]
        jax.config.update("jax_num_cpu_devices", options.devices)


def choose_platform(asked: str) -> str:
    if asked == "cpu":
        return "cpu"
    platform = jax.default_backend()
    if platform == "cpu":
        fall_back_to_cpu(asked, f"jax {jax.__version__}")
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    return platform


def choose_runtime(options: BackendOptions, world: World) -> Runtime:
    device: Any = world.device
    ampere = device.platform == "gpu" and float(getattr(device, "compute_capability", 0)) >= 8
    on_cpu = "bf16" if machine.has_bf16() else "fp32"
    fastest = {"cpu": on_cpu, "gpu": "bf16" if ampere else "fp16"}.get(device.platform, "bf16")
    precision = precision_on(options.precision, device.platform == "gpu", fastest)
    switched_on("cuda_graph", options.cuda_graph, False, "in JAX, XLA decides on CUDA graphs")

    def chosen(asked: Switch) -> bool:
        return device.platform == "gpu" if asked == "auto" else bool(asked)

    return Runtime(
        device.platform,
        precision,
        ampere and precision in HALF,
        options.recompute,
        residual_precision(options, precision),
        chosen(options.fused_loss),
        chosen(options.fused_qkv),
    )
