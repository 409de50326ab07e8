"""A job's rewards, ready to score, with their models loaded."""

from pathlib import Path
from typing import Any

from fairl_steps.errors import UserError
from fairl_steps.files import hash_file
from fairl_steps.rewards.combined import Rewards
from fairl_steps.rewards.model import ModelScorer
from fairl_steps.settings.specs import Spec


def load_rewards(spec: Spec, rewards: list[Any], budget: int, share_prefixes: bool = True) -> Rewards:
    for path, planned in spec.files.items():
        if not Path(path).is_file() or hash_file(Path(path)) != planned:
            raise UserError(f"{path} has changed since the run began. Run again to use its new content.")
    offload = "frozen" in spec.resources.offload
    return Rewards(rewards, lambda name: ModelScorer(spec.helpers[name], spec.store, budget, share_prefixes, offload))
