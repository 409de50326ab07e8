"""Supervised fine-tuning: the mean negative log-probability of the step's trained tokens."""

from typing import Any

from trl import SFTConfig, SFTTrainer

from fairl_steps.data.examples import Example, demonstration
from fairl_steps.models.forward import batch_of, serve_log_probs
from fairl_steps.train.loop import Loop
from fairl_steps.train.setup import Setup


class Sft(Loop, SFTTrainer):
    config_class = SFTConfig
    encode = demonstration

    @staticmethod
    def options(stage: Any) -> dict[str, Any]:
        return {"loss_type": stage.loss_type}

    @classmethod
    def create(cls, setup: Setup) -> Loop:
        trainer: Sft = setup.build(setup.arguments())
        serve_log_probs(setup.model, outputs=("log_probs", "entropy", "is_top1"))
        return trainer

    def size(self, example: Example) -> int:
        return example.trained_tokens

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        return batch_of([sequence for example in examples for sequence in example.sequences], self.setup.pad)
