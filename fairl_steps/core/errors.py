"""Failures that are shown as a message, without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Literal

Cause = Literal["input", "outage", "memory", "gpu_memory", "disk", "time", "interrupted", "killed", "crash"]


class Failure(Exception):
    """A failure whose cause is known. The cause decides whether the job is tried again."""

    cause: Cause = "crash"


class UserError(Failure):
    """Bad settings or data. The message names the place, what was found and the fix."""

    cause = "input"


class Outage(Failure):
    """A service that the job needs did not answer; the same job may succeed later."""

    cause = "outage"


class Interrupted(Failure):
    """The job was asked to stop, and has saved its work."""

    cause = "interrupted"


class OutOfTime(Failure):
    """The job saved its work ahead of its time limit."""

    cause = "time"


def suggest(word: str, options: Iterable[str]) -> str:
    """The sentence that follows a complaint about `word`: its nearest match, or else all the options."""
    options = sorted(options)
    if close := difflib.get_close_matches(word.lower(), options, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(options)}." if options else "None is defined."


def brief(value: object, limit: int = 60) -> str:
    """A value, short enough to quote in a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
