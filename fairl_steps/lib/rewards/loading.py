"""A job's rewards, with their models loaded, and their scores for an inference job's responses."""

from pathlib import Path
from typing import Any

from fairl_steps.core.errors import UserError
from fairl_steps.core.files import hash_file, read_jsonl
from fairl_steps.core.settings.tasks import Inference, RewardTask
from fairl_steps.core.specs import ScoreSpec, Spec, TaskSpec
from fairl_steps.infer.task_runtime import in_parts
from fairl_steps.lib.data.stored import task_rows
from fairl_steps.lib.data.values import Row
from fairl_steps.lib.rewards.base import Completion
from fairl_steps.lib.rewards.combined import Rewards
from fairl_steps.lib.rewards.model import ModelScorer

RESPONSES_PER_PART = 256
# A prepared row, a line of responses.jsonl that answers it, and that line's rewards.
Marked = tuple[Row, Row, Row]


def load_rewards(spec: Spec, rewards: list[Any], budget: int, share_prefixes: bool = True) -> Rewards:
    for path, planned in spec.files.items():
        if not Path(path).is_file() or hash_file(Path(path)) != planned:
            raise UserError(f"{path} has changed since the run began. Run again to use its new content.")
    offload = "frozen" in spec.resources.offload
    return Rewards(rewards, lambda name: ModelScorer(spec.helpers[name], spec.store, budget, share_prefixes, offload))


def score_responses(spec: ScoreSpec | TaskSpec, asked: Inference | RewardTask, rewards: Rewards) -> list[Marked]:
    rows = [row for row in task_rows(spec.store, spec.data, asked) for _ in range(asked.samples)]
    lines = read_jsonl(spec.store / str(spec.responses) / "responses.jsonl")
    data = spec.data.settings
    completions = [Completion.of(line["response"], row, data) for row, line in zip(rows, lines, strict=True)]
    return list(zip(rows, lines, in_parts(spec, completions, RESPONSES_PER_PART, "response", rewards), strict=True))
