"""The errors that routelens raises. The command line prints each as one line."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something that you gave cannot be used. The message says why, and a command exits with status 2."""


class NotApplicable(InputError):
    """An analysis does not suit this model or data, as accuracy does not suit data without labels.

    It is an `InputError`. A report, or `analyze(skip=True)`, leaves the analysis out and gives the reason.
    """


class NotFinite(InputError):
    """A model's links or scores hold NaN or infinity."""


class JobError(RuntimeError):
    """The input was sound, but the job could not finish, as when training reaches NaN. A command exits with 1."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one if there is any."""
    names = sorted(known)
    if nearest := get_close_matches(str(name), names, n=1):
        return InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    return InputError(f"unknown {kind} {name!r}; choose from: {', '.join(names) or '(there are none)'}")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
