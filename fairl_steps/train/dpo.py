"""Direct preference optimisation, with TRL's losses. A pair's prompt goes through each model once."""

from typing import Any

from torch import Tensor
from trl import DPOConfig, DPOTrainer

from fairl_steps.data.examples import Example
from fairl_steps.models.forward import OUTPUTS, batch_of, serve_log_probs
from fairl_steps.models.offload import on_device
from fairl_steps.train.loop import Loop
from fairl_steps.train.setup import Setup


class Dpo(Loop, DPOTrainer):
    config_class = DPOConfig

    @staticmethod
    def options(stage: Any) -> dict[str, Any]:
        return {name: getattr(stage, name) for name in ("beta", "loss_type", "loss_weights", "label_smoothing")}

    @classmethod
    def create(cls, setup: Setup) -> Loop:
        args = setup.arguments(cls)
        # With an adapter TRL needs no second model. Otherwise it is given ours, or it would load one by name.
        reference = setup.reference()
        trainer: Dpo = setup.build(cls, args, ref_model=reference)
        outputs = tuple(name for name in OUTPUTS if name != "log_sum_sq_probs" or trainer.use_weighting)
        serve_log_probs(setup.model, outputs=outputs)
        if reference:
            setup.serve_reference(reference)
        return trainer

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        batch = batch_of([example.sequences[side] for side in (0, 1) for example in examples], self.setup.pad)
        batch["completion_mask"] = (batch.pop("labels") != -100).long()
        return batch

    def metric_size(self, name: str, example: Example) -> int:
        side = {"mean_token_accuracy": 0, "logits/chosen": 0, "logits/rejected": 1}.get(name)
        return super().metric_size(name, example) if side is None else sum(example.sequences[side].trained)

    def method_loss(self, model: Any, examples: list[Example]) -> Tensor:
        with on_device(self.ref_model, self.setup.offloads_frozen):
            loss = super().method_loss(model, examples)
        if self.args.activation_checkpointing:
            # TRL turns checkpointing off and on around the reference, which adds one more hook each time.
            self.setup.model.disable_input_require_grads()
        return loss
