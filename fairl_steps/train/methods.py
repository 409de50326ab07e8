"""The trainer of each `method`."""

from fairl_steps.train.dpo import Dpo
from fairl_steps.train.grpo import Grpo
from fairl_steps.train.loop import Loop
from fairl_steps.train.ppo import Ppo
from fairl_steps.train.reward import RewardModel
from fairl_steps.train.sft import Sft

TRAINERS: dict[str, type[Loop]] = {
    "sft": Sft,
    "dpo": Dpo,
    "reward": RewardModel,
    "grpo": Grpo,
    "gspo": Grpo,
    "ppo": Ppo,
}
