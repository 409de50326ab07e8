"""The mean reward of a model's responses."""

from statistics import fmean

from fairl_steps.data.stored import INDEX, input_columns
from fairl_steps.evaluate.statistics import Scored, mean
from fairl_steps.models import hardware, serving
from fairl_steps.models.responding import respond
from fairl_steps.rewards.base import Completion
from fairl_steps.rewards.loading import load_rewards
from fairl_steps.settings.specs import TaskSpec
from fairl_steps.settings.tasks import RewardTask

RESPONSES_PER_PART = 256


def evaluate(spec: TaskSpec, settings: RewardTask) -> Scored:
    pairs = [(row, response) for row, responses in respond(spec, settings) for response in responses]
    hardware.release_memory()  # The policy's, before a reward model takes its place.
    rewards = load_rewards(spec, settings.rewards, serving.budget_of(spec), settings.share_prefixes)
    completions = [Completion.of(response["response"], row, spec.data.settings) for row, response in pairs]
    marks = serving.in_parts(spec, completions, RESPONSES_PER_PART, "reward", rewards)
    samples = [
        input_columns(row) | response | {"index": row[INDEX]} | mark
        for (row, response), mark in zip(pairs, marks, strict=True)
    ]
    size = settings.samples
    scores = [fmean(mark["reward"] for mark in marks[start : start + size]) for start in range(0, len(marks), size)]
    parts = {name: fmean(mark[name] for mark in marks) for name in marks[0] if name != "reward"}
    cut_off = sum(sample["finish_reason"] == "length" for sample in samples)
    return Scored(mean("reward", scores) | parts | {"cut_off": cut_off}, samples, scores)
