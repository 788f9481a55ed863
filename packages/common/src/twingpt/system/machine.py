"""What can be learnt about this machine without a framework."""

import os
import platform
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path


def processor() -> str:
    """The processor's name, with the number of cores that this process may use."""
    found = re.search(r"model name\s*: (.+)", _cpu_info())
    name = found[1] if found else platform.machine()
    return f"{name} ({cores()} {'core' if cores() == 1 else 'cores'})"


def has_bf16() -> bool:
    """Whether Linux says that the processor has instructions for products in bf16."""
    return "avx512_bf16" in _cpu_info()


def _cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""


def cores() -> int:
    return len(core_numbers())


def core_numbers() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def peak_memory() -> int | None:
    """This process's largest resident size so far, in bytes."""
    if sys.platform == "linux":
        # getrusage would count the memory of whichever process started this one.
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def reset_peak_memory() -> None:
    """Only Linux can, and not in every sandbox."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def total_memory() -> int:
    """The host's memory in bytes, or this container's limit where that is lower."""
    import psutil

    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    total = int(psutil.virtual_memory().total)
    return min(total, int(text)) if text.isdigit() else total
