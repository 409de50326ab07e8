"""Give rewards to an inference job's responses. Writes responses.jsonl, with a line for each of that job's."""

from typing import Any

from fairl_steps.files import write_jsonl
from fairl_steps.models import hardware, serving
from fairl_steps.rewards.loading import load_rewards, score_responses
from fairl_steps.settings.specs import ScoreSpec


def run(spec: ScoreSpec) -> dict[str, Any]:
    serving.begin()
    rewards = load_rewards(spec, spec.rewards, hardware.token_budget(None))
    marked = score_responses(spec, spec.inference, rewards)
    if hardware.rank() == 0:
        write_jsonl(spec.output / "responses.jsonl", (line | mark for _, line, mark in marked))
    return {}
