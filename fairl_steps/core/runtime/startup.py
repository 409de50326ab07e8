"""Shortens a worker's start, most of which goes to importing libraries."""

import gc
import importlib
import pkgutil
import sys

from fairl_steps.core.specs import MergeSpec, Spec, TaskSpec, TrainSpec

# Transformers imports these whenever they are installed, for vision losses and assisted generation.
NEVER_NEEDED = ("scipy", "sklearn", "torchvision", "torchaudio")


def _unneeded(spec: Spec) -> list[str]:
    """The packages that this job cannot come to need, which it can pretend are not installed."""
    if "transformers" in sys.modules or not isinstance(spec, TrainSpec | TaskSpec | MergeSpec):
        return []
    settings = getattr(spec, "settings", None)
    own_code = any(reward.kind == "function" for reward in getattr(settings, "rewards", []))
    tracked = isinstance(spec, TrainSpec) and (spec.wandb or spec.tensorboard)
    if (
        own_code
        or tracked
        or getattr(settings, "backend", None) == "vllm"
        or not getattr(settings, "is_accuracy", True)
    ):
        return []
    models = [spec.trained, *spec.helpers.values()] if isinstance(spec, TrainSpec) else spec.models()
    if any(model.root.trust_remote_code for model in models):
        return []
    optimizer = str(spec.settings.trainer.get("optim", "")) if isinstance(spec, TrainSpec) else ""
    published = any(b"quantization_config" in (model.root.folder / "config.json").read_bytes() for model in models)
    if optimizer or published or any(model.quantized for model in models):
        return ["vllm"]
    return [*NEVER_NEEDED, "vllm", "bitsandbytes", *["deepspeed"] * (not spec.resources.zero_stage)]


def import_step(spec: Spec) -> None:
    """For a process that will run this job and no other."""
    for name in _unneeded(spec):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # These imports make millions of objects that live for good, among which there is no garbage to look for.
    gc.disable()
    importlib.import_module(f"fairl_steps.{spec.step}.step")
    if implementation := getattr(getattr(spec, "settings", None), "implementation", None):
        pkgutil.resolve_name(implementation)
    gc.freeze()
    gc.enable()
