"""Give rewards to an inference job's responses. Writes responses.jsonl, with a line for each of that job's."""

from typing import Any

from fairl_steps.data.stored import task_rows
from fairl_steps.files import read_jsonl, write_jsonl
from fairl_steps.models import hardware, serving
from fairl_steps.rewards.base import Completion
from fairl_steps.rewards.loading import load_rewards
from fairl_steps.settings.specs import ScoreSpec

RESPONSES_PER_PART = 256


def run(spec: ScoreSpec) -> dict[str, Any]:
    serving.begin()
    rows = [row for row in task_rows(spec.store, spec.data, spec.inference) for _ in range(spec.inference.samples)]
    lines = read_jsonl(spec.store / spec.responses / "responses.jsonl")
    completions = [
        Completion.of(one["response"], row, spec.data.settings) for row, one in zip(rows, lines, strict=True)
    ]
    rewards = load_rewards(spec, spec.rewards, hardware.token_budget(None))
    marks = serving.in_parts(spec, completions, RESPONSES_PER_PART, "response", rewards)
    if hardware.rank() == 0:
        write_jsonl(spec.output / "responses.jsonl", (line | mark for line, mark in zip(lines, marks, strict=True)))
    return {}
