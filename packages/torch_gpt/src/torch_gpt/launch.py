"""`--devices N` without torchrun: this process becomes the leader, and starts N - 1 copies."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch

from twingpt import machine

RENDEZVOUS = "TWINGPT_RENDEZVOUS"


def start_workers(size: int) -> None:
    folder = Path(tempfile.mkdtemp(prefix="twingpt-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    threads = int(os.environ.get("OMP_NUM_THREADS", max(1, machine.cores() // size)))
    torch.set_num_threads(threads)
    os.environ.update({RENDEZVOUS: (folder / "store").as_uri(), "WORLD_SIZE": str(size)})
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for rank in range(1, size):
        settings = {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": str(threads)}
        worker = subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the leader, which tells the others.
        )
        threading.Thread(target=_watch_worker, args=(rank, worker), daemon=True).start()


def follow_leader() -> None:
    """In a worker: end when the leader does, however it ends. Its pipe closes then."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(0)

    if RENDEZVOUS in os.environ and "RANK" in os.environ:
        threading.Thread(target=watch, daemon=True).start()


def _watch_worker(rank: int, worker: subprocess.Popen[bytes]) -> None:
    # The main thread may be waiting in a collective that will now never end.
    if code := worker.wait():
        print(
            f"Error: worker {rank} died (exit code {code}). The last checkpoint is whole; "
            "run the same command to resume from it.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)
