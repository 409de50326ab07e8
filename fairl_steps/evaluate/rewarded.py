"""The mean reward of a model's responses. An inference job makes those, so a new reward asks for none again."""

from statistics import fmean

from fairl_steps.evaluate.statistics import Scored, mean
from fairl_steps.evaluate.tasks import RewardTask
from fairl_steps.infer import task_runtime
from fairl_steps.infer.jobs import TaskSpec
from fairl_steps.lib.data.stored import INDEX
from fairl_steps.lib.rewards.loading import load_rewards
from fairl_steps.score.responses import score_responses


def evaluate(spec: TaskSpec, settings: RewardTask) -> Scored:
    rewards = load_rewards(spec, settings.rewards, task_runtime.budget_of(spec), settings.share_prefixes)
    marked = score_responses(spec, settings, rewards)
    samples = [line | {"index": row[INDEX]} | mark for row, line, mark in marked]
    marks, size = [mark for *_, mark in marked], settings.samples
    scores = [fmean(mark["reward"] for mark in marks[start : start + size]) for start in range(0, len(marks), size)]
    parts = {name: fmean(mark[name] for mark in marks) for name in marks[0] if name != "reward"}
    cut_off = sum(sample["finish_reason"] == "length" for sample in samples)
    return Scored(mean("reward", scores) | parts | {"cut_off": cut_off}, samples, scores)
