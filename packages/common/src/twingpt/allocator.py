"""On a CPU, every step frees the buffers that the next one needs, and fresh pages are slow."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.
KEPT_BYTES = 2**29
LARGEST_KEPT = 2**25


def keep_freed_memory() -> None:
    """Let glibc keep a bounded amount for reuse, unless the user has tuned it.

    Larger buffers still go straight back to the system. With no bound, they fragment the heap,
    and a long loop grows until it is killed.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, LARGEST_KEPT)
        mallopt(_TRIM_THRESHOLD, KEPT_BYTES)
