"""Which device and precision to use, and whether to compile."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_gpt.compiling import eager_on_failure
from twingpt.backend import BackendOptions
from twingpt.backend.switches import fall_back_to_cpu, precision_on, residual_precision, switched_on
from twingpt.config import ResidualPrecision, Switch
from twingpt.system import machine
from twingpt.system.console import note

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    compile: bool
    recompute: bool
    residual_precision: ResidualPrecision = "fp32"
    fused_loss: bool = False
    cuda_graph: Switch = False
    """`auto` leaves the choice to the first step, which shows how much memory it takes."""

    @property
    def dtype(self) -> torch.dtype:
        """Of the matrix products."""
        return HALF.get(self.precision, torch.float32)

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return machine.processor() if self.device.type == "cpu" else "Apple GPU"

    @property
    def attention(self) -> str:
        if self.device.type != "cuda":
            return "blocked causal" if self.device.type == "cpu" else "fused (SDPA)"
        if self.precision not in HALF or torch.cuda.get_device_capability(self.device) < (8, 0):
            return "memory-efficient (SDPA)"
        return "cuDNN (SDPA)" if self._prefers_cudnn else "flash (SDPA)"

    @property
    def _prefers_cudnn(self) -> bool:
        """It is reported to be twice as fast as flash on Hopper, and slower on older cards."""
        return self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] >= 9

    def attention_kernels(self) -> AbstractContextManager[object]:
        """For training alone: cuDNN plans anew for each shape, and decoding has many."""
        return sdpa_kernel(CUDNN_FIRST, set_priority=True) if self._prefers_cudnn else nullcontext()

    @contextmanager
    def matmuls(self) -> Iterator[None]:
        """Set the precision of fp32 products, which is global, and put the caller's back after.

        torch has an older and a newer form of the setting. Reading the older raises where the two
        disagree, unless the newer says "ieee". Writing the older sets both.
        """
        libraries = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        newer = [library.fp32_precision for library in libraries]
        for library in libraries:
            library.fp32_precision = "ieee"
        older = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.precision == "tf32" else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(older)
            for library, before in zip(libraries, newer, strict=True):
                library.fp32_precision = before

    def autocast(self) -> torch.autocast:
        half = self.precision in HALF
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    @contextmanager
    def training(self) -> Iterator[None]:
        compiling = eager_on_failure() if self.compile else nullcontext()
        with self.matmuls(), self.attention_kernels(), compiling:
            yield

    @contextmanager
    def inference(self, compiled: bool = False) -> Iterator[None]:
        """Eager by default: scoring and prompts have many shapes, and each would be compiled."""
        mode = eager_on_failure() if compiled else self.uncompiled()
        with torch.no_grad(), self.matmuls(), self.autocast(), mode:
            yield

    def uncompiled(self) -> AbstractContextManager[object]:
        return torch.compiler.set_stance("force_eager") if self.compile else nullcontext()

    def put(self, ids: NDArray[np.int32]) -> Tensor:
        """Copy token ids to the device without waiting for the work that it has queued."""
        host = torch.from_numpy(ids.astype(np.int64))
        if self.device.type == "cuda":
            return host.pin_memory().to(self.device, non_blocking=True)
        return host.to(self.device)


def fetch(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def fetch_as_is(tensor: Tensor) -> NDArray[Any]:
    """In its own type, or in fp32 for the narrower floats, which NumPy lacks."""
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return fetch(tensor) if narrow else tensor.detach().to("cpu", copy=True).numpy()


def choose_runtime(options: BackendOptions) -> Runtime:
    device = _device(options.device)
    on_gpu = device.type == "cuda"
    precision = precision_on(options.precision, on_gpu, _fastest_precision(device))
    switched_on("fused_qkv", options.fused_qkv, False, "it gains nothing in torch")
    graph = switched_on("cuda_graph", options.cuda_graph, on_gpu, "it needs an NVIDIA GPU")
    # Triton's interpreter runs the kernel on a CPU, slowly, which is how the tests check it.
    interpreted = options.fused_loss is True and os.environ.get("TRITON_INTERPRET") == "1"
    return Runtime(
        device,
        precision,
        _compile(options, device),
        options.recompute,
        residual_precision(options, precision),
        switched_on("fused_loss", options.fused_loss, on_gpu or interpreted, "it needs a GPU"),
        graph and options.cuda_graph,
    )


def _device(asked: str) -> torch.device:
    if asked == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        return torch.device("cuda", torch.cuda.current_device())
    if torch.backends.mps.is_available():
        return torch.device("mps")
    fall_back_to_cpu(asked, f"torch {torch.__version__}")
    return torch.device("cpu")


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without its own instructions, bf16 is several times slower than fp32.
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def _compile(options: BackendOptions, device: torch.device) -> bool:
    if not (device.type == "cuda" if options.compile == "auto" else options.compile):
        return False
    # Inductor builds C++ for a CPU, and Triton a launcher in C for a GPU.
    variable, compilers = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++"])
    if any(map(shutil.which, [os.environ[variable]] if variable in os.environ else compilers)):
        return True
    note(f"torch.compile needs a compiler ({compilers[0]}) on the path; running eagerly.")
    return False
