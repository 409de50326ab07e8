"""FSDP and tensor parallelism, through PyTorch's own sharding. Accelerate's FSDP silently becomes DDP without a GPU."""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers import PreTrainedModel, Trainer

from fairl_steps.core.runtime.layout import Layout
from fairl_steps.lib.models import hardware


def loading_options(layout: Layout) -> dict[str, Any]:
    return {"distributed_config": {"tp_size": layout.tensor_parallel}} if layout.tensor_parallel > 1 else {}


def shard(model: PreTrainedModel, precision: str, offload: bool) -> None:
    """Shard each layer, and then what is left, which stays whole from a forward pass to its backward pass."""
    options = {
        "mesh": init_device_mesh(hardware.device().type, (hardware.world_size(),)),
        "mp_policy": MixedPrecisionPolicy(None if precision == "fp32" else hardware.DTYPES[precision], torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=torch.cuda.is_available()) if offload else OffloadPolicy(),
    }
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in [*layers, model]:
        fully_shard(module, **options)  # type: ignore[call-overload]


def reshard(model: PreTrainedModel) -> None:
    """After a forward pass with no backward pass, the model's outermost weights are still whole."""
    if isinstance(model, FSDPModule):
        model.reshard()


def strategy_of(trainer: Trainer, layout: Layout) -> str:
    if trainer.is_deepspeed_enabled:
        return f"zero{int(trainer.model_wrapped.zero_optimization_stage())}"
    if isinstance(trainer.model, FSDPModule):
        return "fsdp"
    wrapped = isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return "ddp" if wrapped or layout.world_size == trainer.get_tp_size() else "unconnected processes"
