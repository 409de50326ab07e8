"""A finished model at work: what inference, scoring and evaluation share, from loading to sharding and resuming."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fairl_steps.core.files import hash_value, read_json, read_json_or, write_json
from fairl_steps.core.progress import Progress, say
from fairl_steps.core.runtime.layout import Layout
from fairl_steps.core.specs import EndpointRef, Spec, TaskSpec
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.adapters import load_trained
from fairl_steps.lib.prefix.forward import patch_forward_for_log_probs, share_prefixes, why_cannot_share_prefixes


def dtype_of(spec: TaskSpec) -> torch.dtype:
    return hardware.weight_dtype(spec.weights.root.dtype, hardware.precision())


def budget_of(spec: TaskSpec) -> int:
    return hardware.token_budget(spec.settings.micro_batch_tokens)


def begin() -> None:
    hardware.claim_device(Layout.current())
    if hardware.world_size() > 1:
        # The ranks meet only at the end, and one may be hours behind another.
        dist.init_process_group("gloo", timeout=timedelta(days=7))


def details(spec: TaskSpec) -> dict[str, Any]:
    if isinstance(spec.model, EndpointRef) or spec.responses:
        return {}
    return {"hardware": hardware.describe(Layout.current()), "precision": str(dtype_of(spec)).removeprefix("torch.")}


def load_stock(spec: TaskSpec) -> Any:
    """With one process and several GPUs, the layers are spread over them."""
    spread = hardware.world_size() == 1 and torch.cuda.device_count() > 1
    options: dict[str, Any] = {
        "attention": spec.settings.attention,
        "device_map": "auto" if spread else {"": hardware.device()},
    }
    return load_trained(spec.weights, spec.store, dtype_of(spec), **options).eval()


def load_model(spec: TaskSpec) -> Any:
    model = load_stock(spec)
    share_prefixes(model, why_cannot_share_prefixes(model.config, spec.settings.share_prefixes))
    patch_forward_for_log_probs(model)
    return model


def in_parts(
    spec: Spec, items: list[Any], size: int, unit: str, compute: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """`compute` over all items, on every rank. Ranks share the parts, and parts outlive a job that is killed.

    The parts are the same for any number of ranks, so that sharding does not even change the rounding.
    """
    parts = [items[start : start + size] for start in range(0, len(items), size)]
    files = [spec.work / "parts" / f"{hash_value([unit, size, number])[:16]}.json" for number in range(len(parts))]
    mine = list(range(hardware.rank(), len(parts), hardware.world_size()))
    missing = [number for number in mine if read_json_or(files[number], None) is None]
    total, done = (sum(len(parts[n]) for n in numbers) for numbers in (mine, set(mine) - set(missing)))
    if done:
        say(f"resuming after {done} {unit}s")
    progress = Progress(unit, total, done)
    for number in missing:
        write_json(files[number], compute(parts[number]))
        write_json(spec.progress_file, [hardware.rank(), unit, number])
        progress.update(done := done + len(parts[number]))
    hardware.barrier()
    return [result for file in files for result in read_json(file)]
