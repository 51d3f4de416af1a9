"""The ways a command can fail, each with its exit code."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class AmpifyError(Exception):
    """A failure with a cause and, where there is one, a remedy."""

    exit_code = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause


class CheckError(AmpifyError):
    """A gate, a tolerance or the type checker said no."""

    exit_code = 1


class InputError(AmpifyError):
    """A file or an option is bad. Nothing was written."""

    exit_code = 2


class RunError(AmpifyError):
    """The environment failed: a missing package, a crashed worker, a full disk."""

    exit_code = 3


@contextmanager
def renaming(temporary: str, name: str) -> Iterator[None]:
    """Makes errors call a temporary path by the name that the user knows."""
    try:
        yield
    except AmpifyError as error:
        texts = (text.replace(temporary, name) for text in (error.cause, error.remedy))
        raise type(error)(*texts) from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing."""
    from difflib import get_close_matches

    close = get_close_matches(word, sorted(known), n=1)
    return f"Did you mean {close[0]}? " if close else ""


def listed(names: Sequence[str], most: int = 8) -> str:
    """The first of them, for a message."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")
