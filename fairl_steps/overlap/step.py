"""Report which of an evaluation's questions stand in the training data. Writes report.json."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from fairl_steps.core.files import write_json
from fairl_steps.core.progress import say
from fairl_steps.core.settings.tasks import OnRows
from fairl_steps.evaluate.questions import load_questions
from fairl_steps.evaluate.tasks import MultipleChoice
from fairl_steps.lib.data.messages import as_turns, before_reply
from fairl_steps.lib.data.stored import ORIGIN, read_split, task_rows
from fairl_steps.lib.data.values import Row
from fairl_steps.overlap.jobs import OverlapSpec

RUN = 13
# A shorter question is too common a phrase to count inside other text.
SHORTEST = 6
EXAMPLES = 20
Words = tuple[str, ...]


def words(text: str) -> Words:
    # Chinese and Japanese have no spaces, so each of their characters counts as a word. So does an operator.
    return tuple(re.findall(r"[\u3040-\u30ff\u4e00-\u9fff+*/=<>^-]|[^\W\u3040-\u30ff\u4e00-\u9fff]+", text.casefold()))


def _texts(row: Row, *roles: str) -> list[str]:
    return [turn["content"] for role in roles if row.get(role) for turn in as_turns(row[role], "user")]


def _turns(row: Row) -> list[str]:
    """What a row asks, if possible without the wording that a template has put around it."""
    for name in ("question", "problem"):
        if isinstance(row.get(name), str):
            return [row[name]]
    turns = before_reply(as_turns(row.get("prompt") or row.get("messages") or row["text"], "user"))
    return [turn["content"] for turn in turns if turn["role"] != "system"]


def _asked(row: Row) -> str:
    return "\n".join(_turns(row))


def _runs(text: Words, length: int) -> Iterator[Words]:
    return zip(*(text[start:] for start in range(length)), strict=False)


class Questions:
    def __init__(self, texts: list[str]) -> None:
        self.whole: dict[Words, list[int]] = defaultdict(list)
        holders: dict[Words, list[int]] = defaultdict(list)
        for number, text in enumerate(map(words, texts)):
            self.whole[text].append(number)
            if len(text) >= SHORTEST:
                for run in set(_runs(text, min(RUN, len(text)))):
                    holders[run].append(number)
        # A run that many questions share is their template's wording, and says nothing about any one of them.
        self.holders = {run: numbers for run, numbers in holders.items() if len(numbers) <= max(2, len(texts) // 10)}
        self.sizes = Counter(number for numbers in self.holders.values() for number in numbers)
        self.lengths: dict[Words, set[int]] = defaultdict(set)
        for run in self.holders:
            self.lengths[run[:SHORTEST]].add(len(run))

    def found_in(self, row: Row) -> set[int]:
        text = words(" ".join(_texts(row, "prompt", "messages", "completion", "chosen", "rejected", "text")))
        starts = ((n, self.lengths.get(start, ())) for n, start in enumerate(_runs(text, SHORTEST)))
        runs = {text[n : n + length] for n, lengths in starts for length in lengths}
        hits = Counter(number for run in runs for number in self.holders.get(run, []))
        mostly = {number for number, count in hits.items() if count > self.sizes[number] / 2}
        wholes = {_asked(row), *_turns(row)}
        return mostly | {number for whole in wholes for number in self.whole.get(words(whole), [])}


def run(spec: OverlapSpec) -> dict[str, Any]:
    if isinstance(spec.settings, MultipleChoice):
        rows, _ = load_questions(spec.store / spec.data.id, spec.settings.model_copy(update={"shots": 0}))
    else:
        assert isinstance(spec.settings, OnRows)
        rows = task_rows(spec.store, spec.data, spec.settings)
    texts = list(map(_asked, rows))
    questions = Questions(texts)
    seen: dict[int, Row] = {}
    for data in spec.trained_on:
        for row in read_split(spec.store / data.id, "train"):
            for number in questions.found_in(row) - seen.keys():
                seen[number] = {"index": number, "question": texts[number], "found_at": row[ORIGIN]}
    examples = [seen[number] for number in sorted(seen)[:EXAMPLES]]
    report = {"questions": len(texts), "overlapping": len(seen), "indices": sorted(seen), "examples": examples}
    write_json(spec.output / "report.json", report)
    say(f"{len(seen)} of {len(texts)} questions stand in the training data")
    return {}
