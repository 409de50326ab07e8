"""The mean reward of a model's responses. An inference job makes those, so a new reward asks for none again."""

from statistics import fmean

from fairl_steps.core.settings.rewards import Reward, reward_titles
from fairl_steps.evaluate.repeats import Questions, question_of
from fairl_steps.evaluate.statistics import Bounds, Scored, apparent_bounds, mean
from fairl_steps.evaluate.tasks import RewardTask
from fairl_steps.infer import task_runtime
from fairl_steps.infer.jobs import TaskSpec
from fairl_steps.lib.data.stored import INDEX
from fairl_steps.lib.data.values import Row
from fairl_steps.lib.rewards.loading import load_rewards
from fairl_steps.score.responses import score_responses


def evaluate(spec: TaskSpec, settings: RewardTask) -> Scored:
    rewards = load_rewards(spec, settings.rewards, task_runtime.budget_of(spec), settings.share_prefixes)
    marked = score_responses(spec, settings, rewards)
    samples = [line | {"index": row[INDEX]} | mark for row, line, mark in marked]
    marks, size = [mark for *_, mark in marked], settings.samples
    questions = Questions(question_of(row) for row, *_ in marked[::size])
    questions.mark(samples, size)

    def by_question(name: str) -> list[float]:
        rows = (marks[start : start + size] for start in range(0, len(marks), size))
        return questions.means([fmean(mark[name] for mark in row) for row in rows])

    scores, parts = by_question("reward"), {name: fmean(by_question(name)) for name in marks[0] if name != "reward"}
    cut_off = sum(sample["finish_reason"] == "length" for sample in samples)
    summary = mean("reward", scores, _bounds(settings.rewards, marks)) | parts | {"cut_off": cut_off}
    return Scored(summary | questions.summary, samples, scores)


def _bounds(rewards: list[Reward], marks: list[Row]) -> Bounds:
    """Of the weighted sum."""
    ends = [
        sorted(reward.weight * end for end in apparent_bounds([mark[f"rewards/{title}"] for mark in marks]))
        for title, reward in zip(reward_titles(rewards), rewards, strict=True)
        if reward.weight
    ]
    return sum(low for low, _ in ends), sum(high for _, high in ends)
