"""A stage's settings as arguments for its TRL config."""

import copy
from typing import Any

import torch
from transformers import Trainer

from fairl_steps.train.jobs import TrainSpec
from fairl_steps.train.schedules import learning_rate_arguments

SAME_NAME = {"weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"}
# Transformers' names.
OPTIMIZERS = {"adamw_8bit": "adamw_8bit", "paged_adamw": "paged_adamw_32bit", "paged_adamw_8bit": "paged_adamw_8bit"}


def trl_arguments(method: type[Trainer], spec: TrainSpec, steps: int, precision: str) -> dict[str, Any]:
    stage, on_gpu = spec.settings, torch.cuda.is_available()
    return {
        "output_dir": str(spec.work),
        "run_name": spec.name,
        "seed": spec.seed,
        "max_steps": steps,
        "learning_rate": stage.peak_learning_rate,
        **learning_rate_arguments(stage, steps),
        **stage.model_dump(include=SAME_NAME),
        **({"optim": OPTIMIZERS[stage.optimizer]} if stage.optimizer in OPTIMIZERS else {}),
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "use_cpu": not on_gpu,
        "activation_checkpointing": on_gpu if stage.gradient_checkpointing is None else stage.gradient_checkpointing,
        "activation_checkpointing_kwargs": {"use_reentrant": False},
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        # A rank may wait for another's rollout, or for a checkpoint of a large model.
        "ddp_timeout": 7200,
        "pad_to_multiple_of": None,
        "trust_remote_code": spec.start.root.trust_remote_code,
        # The loop batches, logs, validates and saves by itself.
        "per_device_train_batch_size": 1,
        "logging_strategy": "no",
        "save_strategy": "no",
        "ignore_data_skip": True,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        **method.options(stage),
    }


def deepspeed_config(spec: TrainSpec) -> dict[str, Any]:
    """DeepSpeed's settings: those that follow from the stage, and the user's own file for the rest."""
    resources, config = spec.resources, copy.deepcopy(spec.deepspeed or {})
    zero = config.setdefault("zero_optimization", {})
    zero["stage"] = resources.zero_stage
    for part, name in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
        if part in resources.offload:
            zero.setdefault(name, {"device": "cpu", "pin_memory": torch.cuda.is_available()})
    zero.setdefault("reduce_bucket_size", "auto")
    if resources.zero_stage == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        zero.setdefault("stage3_prefetch_bucket_size", "auto")
        zero.setdefault("stage3_param_persistence_threshold", "auto")
    for name in ("bf16", "fp16"):
        config.setdefault(name, {})["enabled"] = "auto"
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    # With offloading DeepSpeed would insist on its own Adam, which has to be compiled on every cluster.
    return {"zero_force_ds_cpu_optimizer": False} | config | dict.fromkeys(automatic, "auto")
