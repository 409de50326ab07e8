"""A stage's rewards: built from their settings, weighted and added."""

import pkgutil
from collections.abc import Callable

from fairl_steps.core.errors import UserError
from fairl_steps.core.settings.rewards import ModelReward, Reward, reward_titles
from fairl_steps.lib.rewards.base import Completion, Scorer, checked


def scorer_for(reward: Reward) -> Scorer:
    """For any reward but a model's, which a job has to load."""
    scorer: Scorer = pkgutil.resolve_name(reward.implementation)(reward)
    return scorer


class Rewards:
    def __init__(self, rewards: list[Reward], load_model: Callable[[str], Scorer]) -> None:
        self.scorers = {
            title: (reward, load_model(reward.model) if isinstance(reward, ModelReward) else scorer_for(reward))
            for title, reward in zip(reward_titles(rewards), rewards, strict=True)
        }

    def __call__(self, completions: list[Completion]) -> list[dict[str, float]]:
        """For each completion its `reward`, and each part of it unweighted, as `rewards/<name>`."""
        scores = [{"reward": 0.0} for _ in completions]
        for title, (reward, scorer) in self.scorers.items():
            given = scorer(completions) if completions else []
            try:
                values = checked(given, len(completions))
            except ValueError as error:
                raise UserError(f"the reward {title} {error}.") from None
            for score, value in zip(scores, values, strict=True):
                score[f"rewards/{title}"] = value
                score["reward"] += reward.weight * value
        return scores
