"""What every reward is: a function from completions, with the rows that they answer, to one number each."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fairl_steps.data.messages import before_reply
from fairl_steps.data.values import Row
from fairl_steps.errors import UserError, brief


@dataclass
class Completion:
    text: str
    row: Row
    # False if the prompt holds its own markup.
    chat: bool = True

    @property
    def prompt(self) -> Any:
        """The row's prompt: text, or a list of messages."""
        messages = self.row.get("messages")
        return before_reply(messages) if messages else self.row["prompt"]


Scorer = Callable[[list[Completion]], list[float]]


def expand(setting: Any) -> Any:
    """A text, or a mapping of them, with each ${NAME} filled in from the environment."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise UserError(f"the environment variable {match[1]} is not set. Export it before you start the run.")
        return os.environ[match[1]].strip()

    if isinstance(setting, dict):
        return {name: expand(item) for name, item in setting.items()}
    return re.sub(r"\$\{(\w+)\}", value, setting) if isinstance(setting, str) else setting


def columns(completions: list[Completion]) -> dict[str, list[Any]]:
    """The rows' other columns, each as a list."""
    names = dict.fromkeys(name for completion in completions for name in completion.row)
    taken = ("prompt", "prompts", "completions")
    return {name: [one.row.get(name) for one in completions] for name in names if name not in taken}


def checked(values: Any, count: int) -> list[float]:
    """One finite number for each completion, or a ValueError that says what came instead."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != count:
        found = f"{len(values)} values" if isinstance(values, list | tuple) else brief(values)
        raise ValueError(f"gave {found} for {count} completions")
    numbers = [value.item() if hasattr(value, "item") else value for value in values]
    for number in numbers:
        if not isinstance(number, int | float) or not math.isfinite(number):
            raise ValueError(f"gave {brief(number)}, which is not a finite number")
    return [float(number) for number in numbers]


def answer_block(text: str) -> str | None:
    """What the last <answer>...</answer> holds."""
    before, closed, _ = text.rpartition("</answer>")
    _, opened, inside = before.rpartition("<answer>")
    return inside if opened and closed else None
