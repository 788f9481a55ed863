"""The state that `torch.compile` keeps for the whole process, and the way back when it fails."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from twingpt.system.console import note

RECOMPILES = 8
"""Dynamo's own limit."""


class _Failures(logging.Filter):
    """Dynamo reports an error that it has suppressed only in its log."""

    seen = False

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING or not record.exc_info:
            return True
        error = record.exc_info[1]
        cause = getattr(error, "inner_exception", error)
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
        note(f"torch.compile failed ({reason}); running eagerly.")
        self.seen = torch._dynamo.config.disable = True  # Or it would try each inner function.
        return False


_FAILURES = _Failures()


@contextmanager
def eager_on_failure() -> Iterator[None]:
    """Dynamo runs a function as it is if compiling it fails, so nothing has to be undone.

    The backward pass is compiled with the forward one. Later, its failure would end the step.
    """
    from torch._functorch import config as autograd

    log = logging.getLogger("torch._dynamo.convert_frame")
    dynamo = torch._dynamo.config
    log.addFilter(_FAILURES)
    try:
        with (
            dynamo.patch(suppress_errors=True, disable=_FAILURES.seen or dynamo.disable),
            autograd.patch(force_non_lazy_backward_lowering=True),
        ):
            yield
    finally:
        log.removeFilter(_FAILURES)


def reset_compiler(blocks: int) -> None:
    """Dynamo compiles eight forms of one `forward` in a process, and runs any others eagerly.

    It also takes the sizes of an earlier model or phase as a reason to compile for any size, which
    is slower, and not what a run that resumes in that phase would compile.
    """
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch._dynamo.config.recompile_limit = RECOMPILES + 2 * blocks


def forget_failures() -> None:
    """For a new model, which may compile where the last did not."""
    _FAILURES.seen = False


def has_stayed_compiled() -> bool:
    """False once compiling has failed, or a user's block has changed too often for Dynamo."""
    reasons = torch._dynamo.utils.counters["unimplemented"]
    return not _FAILURES.seen and not any("recompile limit" in why for why in reasons)
