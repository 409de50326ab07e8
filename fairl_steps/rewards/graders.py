"""Graders mark a response against a row's answer. Rewards and evaluations use the same ones."""

import json
import re
from dataclasses import dataclass
from typing import Any, Protocol

from fairl_steps.data.values import Row
from fairl_steps.rewards.base import answer_block
from fairl_steps.rewards.maths import MathGrader
from fairl_steps.settings import rewards, tasks


class Grader(Protocol):
    def readable(self, answer: Any) -> bool:
        """Whether any response could match this answer."""

    def grade(self, response: str, answer: Any) -> tuple[str | None, bool]:
        """The answer that was found in the response, if any, and whether it is right."""


def reference_answer(row: Row) -> Any:
    """A row's `answer`, or else the reply that it would teach."""
    last = (row.get("messages") or [{}])[-1]
    taught = (
        row.get("completion"),
        row.get("chosen"),
        last.get("content") if last.get("role") == "assistant" else None,
    )
    return row["answer"] if row.get("answer") is not None else next((text for text in taught if text), None)


@dataclass
class ExactGrader:
    ignore_case: bool

    def readable(self, answer: Any) -> bool:
        accepted = answer if isinstance(answer, list) else [answer]
        return bool(accepted) and all(isinstance(one, str) and one.strip() for one in accepted)

    def grade(self, response: str, answer: Any) -> tuple[str | None, bool]:
        """An answer that is a list accepts any of its entries."""

        def core(text: str) -> str:
            return (text if (block := answer_block(text)) is None else block).strip()

        def same(one: str, other: str) -> bool:
            return one.casefold() == other.casefold() if self.ignore_case else one == other

        found = core(response)
        return found, any(same(found, core(one)) for one in (answer if isinstance(answer, list) else [answer]))


class KnightsKnavesGrader:
    CLAIM = re.compile(r"\b(\w+) is (not )?an? (knight|knave)\b", re.IGNORECASE)

    def _claims(self, text: Any) -> set[tuple[str, bool]]:
        if isinstance(text, dict):
            text = text.get("solution_text_format") or text.get("solution_text") or json.dumps(text)
        found = self.CLAIM.findall(text) if isinstance(text, str) else []
        return {(name.lower(), (role.lower() == "knight") != bool(negated)) for name, negated, role in found}

    def readable(self, answer: Any) -> bool:
        return bool(self._claims(answer))

    def grade(self, response: str, answer: Any) -> tuple[str | None, bool]:
        # Comparing all claims means that naming both roles for someone earns nothing.
        block = answer_block(response)
        return block, block is not None and self._claims(block) == self._claims(answer)


def grader_for(settings: Any) -> Grader | None:
    """The grader of a reward or task, or None if it needs no answer."""
    if isinstance(settings, rewards.Math | tasks.Gsm8k):
        return MathGrader(getattr(settings, "timeout", 5.0))
    if isinstance(settings, rewards.ExactMatch | tasks.ExactMatchTask):
        return ExactGrader(settings.ignore_case)
    return KnightsKnavesGrader() if isinstance(settings, rewards.KnightsKnaves) else None
