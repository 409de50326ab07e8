"""One file for each training method, which registers itself and is found by the registry.

Planning reads these files, so they import no torch. A loss of log-probabilities fits in its file, as in `simpo.py`. A
method that needs more names a trainer as its `implementation`, which only the job imports.
"""

from fairl_steps.train.methods.dpo import Dpo
from fairl_steps.train.methods.grpo import Grpo, Gspo
from fairl_steps.train.methods.kto import Kto
from fairl_steps.train.methods.ppo import Ppo
from fairl_steps.train.methods.reward import RewardModel
from fairl_steps.train.methods.sft import Sft

__all__ = ["Dpo", "Grpo", "Gspo", "Kto", "Ppo", "RewardModel", "Sft"]
