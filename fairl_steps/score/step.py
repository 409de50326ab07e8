"""Give rewards to an inference job's responses. Writes responses.jsonl, with a line for each of that job's."""

from typing import Any

from fairl_steps.data.stored import task_rows
from fairl_steps.files import read_jsonl, write_jsonl
from fairl_steps.models import hardware, serving
from fairl_steps.rewards.loading import load_rewards, score_responses
from fairl_steps.settings.specs import ScoreSpec


def run(spec: ScoreSpec) -> dict[str, Any]:
    serving.begin()
    rows = [row for row in task_rows(spec.store, spec.data, spec.inference) for _ in range(spec.inference.samples)]
    lines = read_jsonl(spec.store / spec.responses / "responses.jsonl")
    rewards = load_rewards(spec, spec.rewards, hardware.token_budget(None))
    marks = score_responses(spec, rows, lines, spec.data.settings, rewards)
    if hardware.rank() == 0:
        write_jsonl(spec.output / "responses.jsonl", (line | mark for line, mark in zip(lines, marks, strict=True)))
    return {}
