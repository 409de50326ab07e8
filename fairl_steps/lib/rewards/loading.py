"""A job's rewards, with their models loaded."""

from pathlib import Path

from fairl_steps.core.errors import UserError
from fairl_steps.core.files import hash_file
from fairl_steps.core.settings.rewards import Reward
from fairl_steps.core.specs import Spec
from fairl_steps.lib.rewards.combined import Rewards
from fairl_steps.lib.rewards.model import ModelScorer


def load_rewards(spec: Spec, rewards: list[Reward], budget: int, share_prefixes: bool = True) -> Rewards:
    for path, planned in spec.files.items():
        if not Path(path).is_file() or hash_file(Path(path)) != planned:
            raise UserError(f"{path} has changed since the run began. Run again to use its new content.")
    offload = "frozen" in spec.resources.offload
    return Rewards(rewards, lambda name: ModelScorer(spec.helpers[name], spec.store, budget, share_prefixes, offload))
