"""GRPO and GSPO, with TRL's losses. GSPO is GRPO with one probability ratio for each completion."""

from typing import Any

import numpy as np
import torch

from fairl_steps.lib.data.examples import Example
from fairl_steps.lib.prefix.forward import padded
from fairl_steps.train.advantages import group_advantages
from fairl_steps.train.rl import RlTrainer

MEANS_OVER_TOKENS = ("dapo", "cispo", "vespo")
PER_TOKEN_INPUTS = {
    "old": "old_per_token_logps",
    "reference": "ref_per_token_logps",
    "sampled": "sampling_per_token_logps",
}


class GrpoTrainer(RlTrainer):
    @staticmethod
    def options(stage: Any) -> dict[str, Any]:
        level = "sequence" if stage.method == "gspo" or stage.loss_type == "luspo" else "token"
        return RlTrainer.options(stage) | {"loss_type": stage.loss_type, "importance_sampling_level": level}

    def compute_advantages(self, rollout: list[Example], rewards: np.ndarray) -> None:
        stage = self.setup.stage
        advantages = group_advantages(rewards.reshape(-1, stage.group_size), stage.scale_rewards)
        for example, advantage in zip(rollout, advantages.ravel().tolist(), strict=True):
            example.extra["advantage"] = advantage
        # With one step for each rollout, the policy that is trained is the one that sampled.
        if stage.minibatches * stage.rollout_epochs > 1:
            self.add_token_values(
                rollout, lambda batch: {"old": self.model_wrapped(**batch, fused_lm_head=True).log_probs}
            )

    def has_gradient(self, completion: Example) -> bool:
        others = self.beta or self.setup.stage.fixed_micro_batch or self.aux_loss_enabled
        return bool(others or completion.extra["advantage"])

    def size(self, example: Example) -> int:
        return example.trained_tokens if self.loss_type in MEANS_OVER_TOKENS else 1

    def metric_size(self, name: str, example: Example) -> int:
        whole_completions = self.importance_sampling_level == "sequence" and name.startswith("clip_")
        return 1 if whole_completions else super().metric_size(name, example)

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        lengths = [example.trained_tokens for example in examples]
        prompts = [example.sequences[0].ids[:-length] for example, length in zip(examples, lengths, strict=True)]
        completions = [example.sequences[0].ids[-length:] for example, length in zip(examples, lengths, strict=True)]
        known = [name for name in PER_TOKEN_INPUTS if examples[0].extra.get(name) is not None]
        return {
            "prompt_ids": padded(prompts, self.setup.pad, left=True),
            "prompt_mask": padded([[1] * len(prompt) for prompt in prompts], 0, left=True),
            "completion_ids": padded(completions, self.setup.pad),
            "completion_mask": padded([[1] * length for length in lengths], 0),
            "advantages": torch.tensor([example.extra["advantage"] for example in examples]),
            # TRL divides this by the number of ranks, which leaves the mean over this micro-batch.
            "num_items_in_batch": torch.tensor(float(sum(lengths) * self.accelerator.num_processes)),
            **{PER_TOKEN_INPUTS[name]: padded([example.extra[name] for example in examples], 0.0) for name in known},
        }
