"""The one error that users are meant to see, and helpers that word it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can mend. The message gives the value, the rule and the fix."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, so that its absence prints the pip command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs the package '{error.name}', which is not installed. "
            f'In the twingpt checkout, run: pip install ".[{extra}]"'
        ) from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """The nearest known word as a question, or all of them where none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
