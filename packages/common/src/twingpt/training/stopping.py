"""Ctrl-C and SIGTERM as a request to stop after the step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal: int | None = None


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()

    def handle(number: int, _frame: object) -> None:
        request.signal = number
        # The system's own action ends the process even inside a long kernel.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.write(2, b"\nFinishing the step, then saving. Ctrl-C now exits at once.\n")

    # Python lets only its main thread take signals.
    main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
