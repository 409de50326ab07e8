"""The only module that touches the private parts of Transformers' and TRL's trainers. It gives each a public name.

If a library renamed a method that is overridden here, nothing would fail: a stage would just write no logs or
checkpoints. So `tests/test_private_apis.py` checks that each one marked `@override` is still there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer
from typing_extensions import override

Batch = dict[str, Tensor]


class TrainerHooks(Trainer):
    def after_step(self, grad_norm: float, learning_rate: float) -> None:
        """Called after each optimizer step, and once more when an epoch ends."""
        raise NotImplementedError

    def load_trained_weights(self, folder: Path) -> None:
        """Called on resuming, before the model is wrapped. DeepSpeed loads its own."""
        raise NotImplementedError

    def load_optimizer_state(self, folder: Path) -> None:
        """Called on resuming, once the optimizer and its schedule exist."""
        super()._load_optimizer_and_scheduler(str(folder))

    @override
    def _maybe_log_save_evaluate(
        self, loss: Tensor, grad_norm: Tensor | float | None, *_: object, learning_rate: float = 0.0
    ) -> None:
        whole = grad_norm.full_tensor() if isinstance(grad_norm, DTensor) else grad_norm
        self.after_step(float(whole or 0), learning_rate)

    @override
    def _load_from_checkpoint(self, folder: str, model: nn.Module | None = None) -> None:
        self.load_trained_weights(Path(folder))

    @override
    def _load_optimizer_and_scheduler(self, folder: str) -> None:
        self.load_optimizer_state(Path(folder))

    @override
    def _build_accelerator_args(self, **given: object) -> dict[str, Any]:
        """Accelerate need not know of tensor parallelism, since fairl assigns the rows; on CPUs it would refuse."""
        return {**super()._build_accelerator_args(**given), "parallelism_config": None}

    @override
    def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
        """TRL gets only a placeholder, which it need not tokenise."""
        return dataset

    def save_optimizer_state(self, folder: Path) -> None:
        self._save_optimizer_and_scheduler(str(folder))

    def save_loss_scaler(self, folder: Path) -> None:
        self._save_scaler(str(folder))

    def to_device(self, batch: Batch) -> Batch:
        moved: Batch = self._prepare_input(batch)
        return moved

    def log_metric(self, name: str, value: float) -> None:
        """Log a metric of the present micro-batch, as TRL's losses do."""
        self._metrics["train"][name].append(value)

    def take_metrics(self) -> dict[str, float]:
        """What the last loss has logged."""
        taken = {name: values[-1] for logged in self._metrics.values() for name, values in logged.items()}
        for logged in self._metrics.values():
            logged.clear()
        return taken

    def sync_gradients(self, enabled: bool) -> None:
        self.accelerator.gradient_state._set_sync_gradients(enabled)

    @contextmanager
    def metrics_stay_local(self) -> Iterator[None]:
        """TRL gathers metrics inside its losses, which hangs when ranks hold micro-batches of different sizes."""
        names = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")
        for name in names:
            setattr(self.accelerator, name, lambda value, *_, **__: value)
        try:
            yield
        finally:
            for name in names:
                delattr(self.accelerator, name)


def mark_as_sharded(model: PreTrainedModel) -> None:
    """Or the trainer would move the whole model to one device, and wrap it in DDP."""
    model._is_distributed_loading_by_transformers = True
