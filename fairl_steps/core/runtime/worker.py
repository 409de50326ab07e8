"""A process that does a step's work, and leaves a record of why it failed."""

import errno
import importlib
import os
import re
import sys
import time
import traceback
from typing import Any

from fairl_steps.core.errors import Cause, Failure
from fairl_steps.core.files import write_json
from fairl_steps.core.runtime.startup import import_step
from fairl_steps.core.specs import Spec, TrainSpec
from fairl_steps.core.store.artifacts import Store
from fairl_steps.core.store.locks import die_with_parent, lock

DISK_FULL = "The disk is full. Free some space, or move `store` and `scratch`, and run again: no saved work is lost."


def perform(spec: Spec) -> None:
    """Run the step, which fills `spec.output` and returns facts for the manifest."""
    details: dict[str, Any] | None = importlib.import_module(f"fairl_steps.{spec.step}.step").run(spec)
    if os.environ.get("RANK", "0") == "0":
        write_json(spec.work / "details.json", details or {})


def memory_advice(spec: Spec) -> str:
    if not isinstance(spec, TrainSpec):
        return (
            "Lower `micro_batch_tokens` or `concurrency`. If the weights alone do not fit, spread them over several "
            "GPUs with `resources: {gpus: 4, processes: 1}`."
        )
    stage, sharded = spec.settings, spec.resources.strategy in ("zero3", "fsdp")
    options = {
        "lower `micro_batch_size`" if stage.fixed_micro_batch else "lower `micro_batch_tokens`": True,
        "set `gradient_checkpointing: true`": not stage.gradient_checkpointing,
        "lower `concurrency`, if it happened during a rollout": hasattr(stage, "rewards"),
        "use more GPUs with `resources.strategy: zero3`": not (sharded or stage.quantize),
        "set `resources.offload`": not stage.resources.offload,
        "add `lora`": not stage.lora,
        "add `quantize: nf4`": bool(stage.lora and not (sharded or stage.quantize)),
    }
    return f"In order of cost: {'; '.join(option for option, applies in options.items() if applies)}."


def diagnose(error: BaseException, spec: Spec) -> tuple[Cause, str]:
    if isinstance(error, Failure):
        return error.cause, str(error)
    text = str(error)
    # torch.save and safetensors report a full disk in their own words.
    full = re.search("No space left|quota exceeded|file write failed|unexpected pos \\d+ vs", text)
    if full or (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return "disk", DISK_FULL
    if type(error).__name__ == "OutOfMemoryError" or "CUDA out of memory" in text:
        return "gpu_memory", f"{spec.where}: the GPU ran out of memory. {memory_advice(spec)}"
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        return "memory", f"{spec.where}: the machine ran out of memory. Raise `resources.memory`."
    if re.search("Connection (closed|reset) by peer|NCCL.*(timeout|remote process|aborted)|Broken pipe", text):
        return "killed", "Another process of the job was lost."
    return "crash", f"{type(error).__name__}: {text}"


def work(spec: Spec) -> None:
    die_with_parent()
    # Made first, and with room to spare, so that a full disk can still be reported.
    record = spec.work / f"failure-{os.environ.get('RANK', '0')}.json"
    reserve = record.with_suffix(".reserve")
    with lock(Store(spec.store).lock_file(f"{spec.id}.workers"), "waiting to start", shared=True):
        try:
            reserve.write_bytes(bytes(16384))
            import_step(spec)
            perform(spec)
        except Exception as error:
            cause, message = diagnose(error, spec)
            if not isinstance(error, Failure):
                traceback.print_exc()
            reserve.unlink(missing_ok=True)
            write_json(record, {"cause": cause, "message": message, "time": time.time()})
            # An ordinary exit could wait forever in the teardown of a process group whose other ranks are blocked.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
