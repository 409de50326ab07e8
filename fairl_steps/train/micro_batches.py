"""One optimizer step on any of TRL's trainers: rows are cut into micro-batches, each weighed by its share of the step.

TRL's losses are means over a micro-batch. Weighing them here, and only here, makes the update the same however the rows
are cut and on however many ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer

from fairl_steps.lib.data.examples import Encoder, Example
from fairl_steps.lib.models.offload import on_device
from fairl_steps.lib.prefix.forward import is_shared
from fairl_steps.lib.prefix.tree import pack_by_token_budget
from fairl_steps.train.metrics_log import Averages
from fairl_steps.train.schedules import epoch_batch
from fairl_steps.train.setup import Setup
from fairl_steps.train.sharding import reshard

# TRL's metrics that are means over tokens, and those that mean nothing for a micro-batch of any size.
PER_TOKEN = ("entropy", "mean_token_accuracy", "kl", "clip_", "value_", "policy_loss")
UNUSED = ("num_tokens", "step_time", "min_reward", "max_reward", "clip_ratio/low_min", "clip_ratio/high_max")


@dataclass
class MicroBatch:
    """A micro-batch. One with no share only keeps this rank in step with the others."""

    examples: list[Example]
    share: float
    loss: Callable[[Any, list[Example]], Tensor]
    metric: str = "loss"
    factor: float = 1.0


@contextmanager
def metrics_stay_local(accelerator: Any) -> Iterator[None]:
    """TRL gathers metrics inside its losses, which hangs when ranks hold micro-batches of different sizes."""
    names = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")
    vars(accelerator).update(dict.fromkeys(names, lambda value, *_, **__: value))
    try:
        yield
    finally:
        for name in names:
            delattr(accelerator, name)


class MicroBatchTrainer(Trainer):
    """A method gives `config_class`, `encode`, `options`, `create`, `collate` and, unless it averages rows, `size`."""

    config_class: Any
    encode: ClassVar[Encoder]
    setup: Setup
    averages: Averages

    @staticmethod
    def options(stage: Any) -> dict[str, Any]:
        """The method's own keys, as arguments for its TRL config."""
        raise NotImplementedError

    @staticmethod
    def captions(example: Example) -> list[str]:
        """What `fairl show` says of each of an example's sequences."""
        return [""] * len(example.sequences)

    @classmethod
    def create(cls, setup: Setup) -> Any:
        raise NotImplementedError

    def _build_accelerator_args(self, **given: Any) -> dict[str, Any]:
        """Accelerate need not know of tensor parallelism, since the rows are dealt here; on CPUs it would refuse."""
        return {**super()._build_accelerator_args(**given), "parallelism_config": None}

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        raise NotImplementedError

    def size(self, example: Example) -> int:
        """How many of the things that the loss averages over are in an example."""
        return 1

    def metric_size(self, name: str, example: Example) -> int:
        """As `size`, for one of TRL's metrics."""
        return example.trained_tokens if name.startswith(PER_TOKEN) else 1

    def method_loss(self, model: Any, examples: list[Example]) -> Tensor:
        return super().compute_loss(model, self._prepare_input(self.collate(examples)))

    @contextmanager
    def running_reference(self) -> Iterator[Any]:
        """Gives the model to pass to TRL's `compute_ref_log_probs`, which turns an adapter off by itself."""
        with on_device(self.ref_model, self.setup.offloads_frozen):
            yield self.ref_model or self.model
        if self.setup.model.is_activation_checkpointing:
            # TRL turns checkpointing off and on around the reference, which adds one more hook each time.
            self.setup.model.disable_input_require_grads()

    def micro_batches_for_rank(self, examples: list[Example], fixed: int | None = None) -> list[list[int]]:
        """This rank's micro-batches, as indices. Every rank gets equally many, so some may be empty."""
        rank, ranks = self.setup.data_rank, self.setup.data_ranks
        if fixed:
            batches = [list(range(len(examples)))[start : start + fixed] for start in range(0, len(examples), fixed)]
            batches += [[]] * (-len(batches) % ranks)
        else:
            items = [[sequence.ids for sequence in example.sequences] for example in examples]
            batches = pack_by_token_budget(items, self.setup.budget, ranks, shared=is_shared(self.setup.model))
        return batches[rank::ranks]

    def micro_batches(
        self, examples: list[Example], size: Callable[[Example], int], loss: Any, **values: Any
    ) -> list[MicroBatch]:
        total, shortest = sum(map(size, examples)), min(examples, key=lambda example: len(example.sequences[0].ids))
        batches = [
            [examples[index] for index in batch]
            for batch in self.micro_batches_for_rank(examples, self.setup.stage.fixed_micro_batch)
        ]
        return [MicroBatch(batch or [shortest], sum(map(size, batch)) / total, loss, **values) for batch in batches]

    def step_micro_batches(self, step: int) -> list[MicroBatch]:
        rows, setup = self.setup.data.train, self.setup
        examples = [rows[index] for index in epoch_batch(len(rows), setup.stage.batch_size, setup.spec.seed, step)]
        return self.micro_batches(examples, self.size, self.method_loss)

    def run_micro_batch(self, model: Any, part: MicroBatch) -> Tensor:
        """The part's mean loss. Its metrics go to `averages`."""
        with metrics_stay_local(self.accelerator), self.accelerator.autocast():
            loss = part.loss(model, part.examples)
        self.averages.add(part.metric, loss.item(), part.share)
        for logged in self._metrics.values():
            for name, values in logged.items():
                if name not in UNUSED and part.share:
                    self.averages.add(name, values[-1], sum(self.metric_size(name, e) for e in part.examples))
            logged.clear()
        return loss

    def get_train_dataloader(self) -> DataLoader:
        """One empty batch for each step, whose rows follow from its number."""
        return DataLoader([{}] * self.args.max_steps, collate_fn=lambda _: {})  # type: ignore[arg-type]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step, setup = self.state.global_step, self.setup
        self.averages = Averages()
        parts = self.step_micro_batches(step)
        # Seeded by the step, so that dropout needs no state to resume exactly.
        torch.manual_seed(np.random.SeedSequence([setup.spec.seed, step, setup.data_rank]).generate_state(1)[0])
        model.train()
        for part in parts:
            last = part is parts[-1]
            self.accelerator.gradient_state._set_sync_gradients(last)
            # Sharded gradients are reduced after every micro-batch, since holding them whole would undo the sharding.
            deferred = not last and isinstance(model, torch.nn.parallel.DistributedDataParallel)
            with (
                model.no_sync() if deferred else nullcontext(),
                getattr(self, "maybe_activation_offload_context", nullcontext()),
            ):
                self.backward(model, part)
        return torch.zeros((), device=self.args.device)

    def backward(self, model: Any, part: MicroBatch) -> None:
        # The ranks' gradients are averaged, while the shares are meant to be added.
        loss = self.run_micro_batch(model, part) * (part.share * part.factor * self.setup.data_ranks)
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        rows, stage = self.setup.data.validation, self.setup.stage
        self.averages = Averages()
        self.model_wrapped.eval()
        block = (stage.fixed_micro_batch or 8) * 128
        for start in range(0, len(rows), block):
            examples = [rows[index] for index in range(start, min(start + block, len(rows)))]
            total = sum(map(self.size, examples))
            for part in self.micro_batches(examples, self.size, self.method_loss):
                part.share *= total
                self.run_micro_batch(self.model_wrapped, part)
        reshard(self.model)
        return self.averages.over_ranks()
