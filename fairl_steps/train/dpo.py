"""Direct preference optimisation, with TRL's losses. A pair's prompt goes through each model once."""

from typing import Any

import torch
from trl import DPOConfig, DPOTrainer

from fairl_steps.core.files import hash_value
from fairl_steps.lib.data.examples import Example, preference
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.head import OUTPUTS
from fairl_steps.lib.prefix.forward import batch_of, patch_forward_for_log_probs
from fairl_steps.train.loop import StageTrainer
from fairl_steps.train.micro_batches import MicroBatch
from fairl_steps.train.setup import Setup


class DpoTrainer(StageTrainer, DPOTrainer):
    config_class = DPOConfig
    encode = preference
    # The reference's log-probabilities of chosen and rejected, by a hash of the pair.
    known: dict[str, list[float]]

    @staticmethod
    def options(stage: Any) -> dict[str, Any]:
        return {name: getattr(stage, name) for name in ("beta", "loss_type", "loss_weights", "label_smoothing")}

    @staticmethod
    def captions(example: Example) -> list[str]:
        return ["chosen", "rejected"]

    @classmethod
    def create(cls, setup: Setup) -> StageTrainer:
        args = setup.arguments()
        # With an adapter TRL needs no second model. Otherwise it is given ours, or it would load one by name.
        reference = setup.reference()
        trainer: DpoTrainer = setup.build(args, ref_model=reference)
        outputs = tuple(name for name in OUTPUTS if name != "log_sum_sq_probs" or trainer.use_weighting)
        patch_forward_for_log_probs(setup.model, outputs=outputs)
        if reference:
            setup.patch_reference(reference)
        # Set only now, or TRL would go through the whole dataset before the first step.
        trainer.precompute_ref_logps, trainer.known = True, {}
        return trainer

    def method_state(self) -> Any:
        return self.known

    def load_method_state(self, state: Any) -> None:
        self.known = state or {}

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        batch = batch_of([example.sequences[side] for side in (0, 1) for example in examples], self.setup.pad)
        batch["completion_mask"] = (batch.pop("labels") != -100).long()
        if "reference" in examples[0].extra:
            sides = torch.tensor([example.extra["reference"] for example in examples]).T
            batch |= {"ref_chosen_logps": sides[0], "ref_rejected_logps": sides[1]}
        return batch

    def metric_size(self, name: str, example: Example) -> int:
        side = {"mean_token_accuracy": 0, "logits/chosen": 0, "logits/rejected": 1}.get(name)
        return super().metric_size(name, example) if side is None else sum(example.sequences[side].trained)

    def micro_batches(self, examples: list[Example], *others: Any, **values: Any) -> list[MicroBatch]:
        """The reference goes first, while no activations are held, and sees no pair twice."""
        names = [hash_value([sequence.ids for sequence in example.sequences])[:20] for example in examples]
        found = self._reference({n: e for n, e in zip(names, examples, strict=True) if n not in self.known})
        for name, example in zip(names, examples, strict=True):
            example.extra["reference"] = found.get(name) or self.known[name]
        if self.setup.steps > self.setup.steps_per_epoch or not torch.is_grad_enabled():  # They will come again.
            self.known |= found
        return super().micro_batches(examples, *others, **values)

    def _reference(self, pairs: dict[str, Example]) -> dict[str, list[float]]:
        if not pairs:
            return {}
        names, examples = list(pairs), list(pairs.values())
        mine: dict[str, list[float]] = {}
        with self.running_reference() as reference:
            for indices in self.micro_batches_for_rank(examples, self.setup.stage.fixed_micro_batch):
                batch = self._prepare_input(self.collate([examples[n] for n in indices or [0]]))
                sides = torch.stack(self.compute_ref_log_probs(reference, batch), 1)
                mine |= {names[n]: values for n, values in zip(indices, sides.tolist(), strict=False)}
        return {name: values for theirs in hardware.gather(mine) for name, values in theirs.items()}
