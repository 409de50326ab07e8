"""What PPO, GRPO and GSPO share: a rollout, its rewards and log-probabilities, and the steps that learn from it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer
from trl.models.utils import prepare_deepspeed

from fairl_steps.core.progress import warn
from fairl_steps.lib.data.examples import Example, prompt
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.offload import on_device
from fairl_steps.lib.prefix.forward import batch_of, patch_forward_for_log_probs
from fairl_steps.lib.rewards.base import Completion
from fairl_steps.train.advantages import Moments, is_flat, shaped
from fairl_steps.train.loop import StageTrainer
from fairl_steps.train.micro_batches import MicroBatch
from fairl_steps.train.rollouts import Rollouts, describe
from fairl_steps.train.schedules import full_batch
from fairl_steps.train.setup import Setup

TRAINING, VALIDATION = 0, 1
SILENT_ROLLOUTS = 3
VLLM_SEQUENCES = 256


class RlTrainer(StageTrainer, GRPOTrainer):
    """A method gives `compute_advantages`, which adds to each completion whatever its loss will need."""

    config_class = GRPOConfig
    encode = prompt
    goal = ("reward", 1)

    rollouts: Rollouts
    # The rollout that is being learned from, its metrics, and which one it is.
    rollout: list[Example]
    rollout_metrics: dict[str, float]
    rollout_number = -1
    rollouts_without_signal = 0
    moments: dict[str, Moments]

    @staticmethod
    def options(stage: Any) -> dict[str, Any]:
        group = max(2, stage.group_size)
        prompts_at_once = min(stage.batch_size * stage.minibatches, max(1, VLLM_SEQUENCES // group))
        return {
            **{name: getattr(stage, name) for name in ("temperature", "epsilon", "epsilon_high")},
            "max_completion_length": stage.max_new_tokens,
            "disable_dropout": True,
            # TRL checks these against each other, and sizes vLLM by them. The loop makes the batches.
            "num_generations": group,
            "per_device_train_batch_size": group * prompts_at_once,
        }

    @classmethod
    def create(cls, setup: Setup) -> StageTrainer:
        rollouts = Rollouts(setup)
        args = setup.arguments(**rollouts.vllm_arguments(setup.running))
        trainer: RlTrainer = setup.build(args, reward_funcs=rollouts.rewards)
        # Set only now, or TRL would load a reference by name.
        trainer.beta = setup.stage.beta
        patch_forward_for_log_probs(setup.model, setup.stage.temperature, ("log_probs", "entropy"))
        if setup.stage.beta and (reference := setup.reference()):
            setup.patch_reference(reference, setup.stage.temperature)
            sharded = setup.layout.strategy == "zero3"
            trainer.ref_model = (
                prepare_deepspeed(reference, trainer.accelerator) if sharded else reference.to(args.device)
            )
        trainer.rollouts, trainer.rollout, trainer.rollout_metrics = rollouts, [], {}
        trainer.moments = {"rewards": Moments(), "returns": Moments()}
        return trainer

    def compute_advantages(self, rollout: list[Example], rewards: np.ndarray) -> None:
        raise NotImplementedError

    def has_gradient(self, completion: Example) -> bool:
        """A completion that has none is counted in the step's mean, but takes no pass through the model."""
        return True

    def method_state(self) -> Any:
        return {
            "rollout": [example.to_record() for example in self.rollout],
            "counts": [self.rollout_number, self.rollouts_without_signal, self.rollout_metrics],
            "moments": {name: astuple(moments) for name, moments in self.moments.items()},
        }

    def load_method_state(self, state: Any) -> None:
        self.rollout = list(map(Example.from_record, state["rollout"]))
        self.rollout_number, self.rollouts_without_signal, self.rollout_metrics = state["counts"]
        self.moments = {name: Moments(*values) for name, values in state["moments"].items()}

    def step_micro_batches(self, step: int) -> list[MicroBatch]:
        setup, stage = self.setup, self.setup.stage
        number, within = divmod(step, stage.minibatches * stage.rollout_epochs)
        if number != self.rollout_number:
            self._roll_out(number, step)
        for name, value in self.rollout_metrics.items():
            self.averages.add(name, value)
        epoch, minibatch = divmod(within, stage.minibatches)
        groups = np.random.default_rng([setup.spec.seed, number, epoch]).permutation(
            stage.batch_size * stage.minibatches
        )
        chosen = set(groups.reshape(stage.minibatches, -1)[minibatch].tolist())
        examples = [example for example in self.rollout if example.extra["group"] in chosen]
        counted = [example for example in examples if example.extra["ended"] or not stage.mask_truncated]
        # With nothing to learn from, one completion still gives the step its metrics and its gradient of 0.
        useful = list(filter(self.has_gradient, counted)) or counted[:1]
        parts = (
            self.micro_batches(useful, self.size, self.method_loss)
            if useful
            else [MicroBatch(examples[:1], 0, self.method_loss)]
        )
        if len(useful) < len(counted):
            kept = sum(map(self.size, useful)) / sum(map(self.size, counted))
            self.averages.add("loss", 0.0, (1 - kept) / setup.data_ranks)
            for part in parts:
                part.share *= kept
        if rows := setup.data.supervised:
            examples = [rows[index] for index in full_batch(len(rows), stage.batch_size, setup.spec.seed, step)]
            extra = self.micro_batches(
                examples, lambda e: e.trained_tokens, self._supervised_loss, metric="sft_loss", factor=stage.sft_weight
            )
            return extra + parts  # These come first: the last pass, which syncs gradients, has to reach the critic too.
        return parts

    def _supervised_loss(self, model: Any, examples: list[Example]) -> Tensor:
        batch = batch_of([s for example in examples for s in example.sequences], self.setup.pad, self.args.device)
        output = model(**batch, fused_lm_head=True, temperature=1.0)
        return -output.log_probs.sum() / output.label_mask.sum()

    def _roll_out(self, number: int, step: int) -> None:
        setup, stage = self.setup, self.setup.stage
        rows = full_batch(len(setup.data.train), stage.batch_size * stage.minibatches, setup.spec.seed, number)
        prompts = [setup.data.train[row] for row in rows]
        rollout = self.rollouts.collect(self, prompts, stage.group_size, (TRAINING, number))
        raw = np.array([example.extra["scores"]["reward"] for example in rollout])
        rewards = shaped(raw, stage, self.moments["rewards"])
        if stage.beta:
            with on_device(self.ref_model, setup.offloads_frozen):
                self.add_token_values(rollout, self._reference_log_probs)
        self.compute_advantages(rollout, rewards)
        flat = is_flat(rewards.reshape(1, -1) if stage.method == "ppo" else rewards.reshape(-1, stage.group_size))
        self.rollout, self.rollout_number = rollout, number
        self.rollout_metrics = describe(rollout) | {"reward_std": float(raw.std()), "flat_groups": float(flat.mean())}
        self._note_signal_strength(bool(flat.all()))
        shown = rollout[:: max(1, len(rollout) // max(1, stage.logged_completions))][: stage.logged_completions]
        asked = [Completion("", prompts[example.extra["group"]].extra["row"]).prompt for example in shown]
        lines = [
            {"prompt": p, "completion": e.extra["text"], **e.extra["scores"]} for p, e in zip(asked, shown, strict=True)
        ]
        self.metrics_log.add("completions", [{"step": step + 1} | line for line in lines])

    def _note_signal_strength(self, flat: bool) -> None:
        all_masked = self.setup.stage.mask_truncated and self.rollout_metrics["completions/truncated"] == 1
        count = self.rollouts_without_signal = self.rollouts_without_signal + 1 if flat or all_masked else 0
        # At the first rollout, or once it is no accident, and then ever more rarely.
        if count and (self.rollout_number == 0 or (count >= SILENT_ROLLOUTS and (count & (count + 1)) == 0)):
            why = (
                "every completion is cut off and masked"
                if all_masked
                else "completions that are compared score the same"
            )
            fix = "Read completions.jsonl; then raise `max_new_tokens`, or ease the reward or the prompts."
            warn(f"the rewards have given no signal in {count} rollout(s) in a row: {why}. {fix}")

    @torch.no_grad()
    def add_token_values(
        self, rollout: list[Example], measure: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    ) -> None:
        """Add to each completion's `extra` the values that `measure` gives for its tokens. The ranks share the work."""
        self.model_wrapped.eval()
        mine = {}
        for indices in self.micro_batches_for_rank(rollout):
            batch = batch_of([rollout[n].sequences[0] for n in indices or [0]], self.setup.pad, self.args.device)
            with self.accelerator.autocast():
                measured = {name: values.float().cpu() for name, values in measure(batch).items()}
            for row, (index, scored) in enumerate(zip(indices, batch["labels"][:, 1:].cpu() != -100, strict=False)):
                mine[index] = {name: values[row][scored].tolist() for name, values in measured.items()}
        for theirs in hardware.gather(mine):
            for index, values in theirs.items():
                rollout[index].extra |= values

    def _reference_log_probs(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        model = self.ref_model or self.model_wrapped
        with nullcontext() if self.ref_model else self.model.disable_adapter():
            return {"reference": model(**batch, fused_lm_head=True).log_probs}

    def validate(self) -> dict[str, float]:
        """The rewards of one completion for each held-out prompt, drawn with the same random numbers every time."""
        return describe(self.rollouts.collect(self, list(self.setup.data.validation), 1, (VALIDATION,)))
