"""A stage's rewards: built from their settings, weighted and added."""

from collections.abc import Callable
from typing import Any

from fairl_steps.core.settings.rewards import ModelReward, Reward
from fairl_steps.lib.rewards import built_in
from fairl_steps.lib.rewards.base import Completion, Scorer
from fairl_steps.lib.rewards.client import ServerClient
from fairl_steps.lib.rewards.function import user_function

SCORERS: dict[str, Callable[[Any], Scorer]] = {
    "math": built_in.graded,
    "exact_match": built_in.graded,
    "knights_knaves": built_in.graded,
    "format": built_in.well_formed,
    "tag_count": built_in.tag_count,
    "regex": built_in.matching,
    "length": built_in.near_length,
    "function": user_function,
    "url": ServerClient,
}


class Rewards:
    def __init__(self, rewards: list[Any], load_model: Callable[[str], Scorer]) -> None:
        self.scorers: dict[str, tuple[Reward, Scorer]] = {}
        for number, reward in enumerate(rewards, 1):
            title = f"{reward.title}_{number}" if reward.title in self.scorers else reward.title
            scorer = load_model(reward.model) if isinstance(reward, ModelReward) else SCORERS[reward.kind](reward)
            self.scorers[title] = reward, scorer

    def __call__(self, completions: list[Completion]) -> list[dict[str, float]]:
        """For each completion its `reward`, and each part of it unweighted, as `rewards/<name>`."""
        scores = [{"reward": 0.0} for _ in completions]
        for title, (reward, scorer) in self.scorers.items():
            for score, value in zip(scores, scorer(completions) if completions else [], strict=True):
                score[f"rewards/{title}"] = value
                score["reward"] += reward.weight * value
        return scores
