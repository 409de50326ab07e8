"""GRPO and GSPO, with TRL's losses. GSPO is GRPO with one probability ratio for each completion."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairl_steps.lib.data.examples import Trajectory
from fairl_steps.lib.prefix.batches import padded
from fairl_steps.train.advantages import group_advantages
from fairl_steps.train.methods import Grpo, Gspo
from fairl_steps.train.rl import RlTrainer
from fairl_steps.train.trainer_internals import Batch

MEANS_OVER_TOKENS = ("dapo", "cispo", "vespo")


class GrpoTrainer(RlTrainer[Grpo]):
    @staticmethod
    def options(stage: Grpo) -> dict[str, Any]:
        level = "sequence" if isinstance(stage, Gspo) or stage.loss_type == "luspo" else "token"
        return RlTrainer.options(stage) | {"loss_type": stage.loss_type, "importance_sampling_level": level}

    def _log_probs(self, batch: Batch) -> list[Tensor]:
        return [self.model_wrapped(**batch, fused_lm_head=True).log_probs]

    def compute_advantages(self, rollout: list[Trajectory], rewards: np.ndarray) -> None:
        advantages = group_advantages(self.compared_together(rewards), self.stage.scale_rewards)
        for trajectory, advantage in zip(rollout, advantages.ravel().tolist(), strict=True):
            trajectory.advantage = advantage
        # With one step for each rollout, the policy that is trained is the one that sampled.
        if self.stage.minibatches * self.stage.rollout_epochs > 1:
            for trajectory, (log_probs,) in self.token_values(rollout, self._log_probs):
                trajectory.old_log_probs = log_probs

    def has_gradient(self, trajectory: Trajectory) -> bool:
        return bool(trajectory.advantage or self.beta or self.stage.fixed_micro_batch or self.aux_loss_enabled)

    def size(self, example: Trajectory) -> int:
        return example.trained_tokens if self.loss_type in MEANS_OVER_TOKENS else 1

    def metric_size(self, name: str, example: Trajectory) -> int:
        whole_completions = self.importance_sampling_level == "sequence" and name.startswith("clip_")
        return 1 if whole_completions else super().metric_size(name, example)

    def collate(self, examples: list[Trajectory]) -> Batch:
        lengths = [example.trained_tokens for example in examples]
        prompts = [example.sequences[0].ids[:-length] for example, length in zip(examples, lengths, strict=True)]
        completions = [example.sequences[0].ids[-length:] for example, length in zip(examples, lengths, strict=True)]
        per_token = {
            "old_per_token_logps": [example.old_log_probs for example in examples],
            "ref_per_token_logps": [example.reference_log_probs for example in examples],
            "sampling_per_token_logps": [example.sampler_log_probs or [] for example in examples],
        }
        return {
            "prompt_ids": padded(prompts, self.setup.pad, left=True),
            "prompt_mask": padded([[1] * len(prompt) for prompt in prompts], 0, left=True),
            "completion_ids": padded(completions, self.setup.pad),
            "completion_mask": padded([[1] * length for length in lengths], 0),
            "advantages": torch.tensor([example.advantage for example in examples]),
            # TRL divides this by the number of ranks, which leaves the mean over this micro-batch.
            "num_items_in_batch": torch.tensor(float(sum(lengths) * self.accelerator.num_processes)),
            **{name: padded(rows, 0.0) for name, rows in per_token.items() if rows[0]},
        }
