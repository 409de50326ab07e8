"""Shortens a worker's start, most of which goes to importing libraries."""

import gc
import pkgutil
import sys

from fairl_steps.core.registry import packages_behind
from fairl_steps.core.settings.tasks import Evaluation
from fairl_steps.core.settings.training import Stage
from fairl_steps.core.specs import ModelRef, Spec
from fairl_steps.core.step import STEPS

# Transformers, TRL and PEFT import these whenever they are installed, whether or not a job uses them.
SLOW_IMPORTS = ["scipy", "sklearn", "torchvision", "torchaudio", "vllm", "bitsandbytes", "deepspeed"]


def _is_ordinary(model: ModelRef) -> bool:
    """A wrapper's towers may need any of the slow imports."""
    config = model.root.config
    return not (model.root.trust_remote_code or model.quantized or {"quantization_config", "text_config"} & set(config))


def unneeded_packages(spec: Spec) -> list[str]:
    """The packages that a job can pretend are not installed: none, if it runs any code whose needs are unknown."""
    if not spec.has_known_imports() or packages_behind(spec) or spec.optional_packages().keys() - {"deepspeed"}:
        return []
    if not all(map(_is_ordinary, spec.models())):
        return []
    return [name for name in SLOW_IMPORTS if name not in spec.optional_packages()]


def import_step(spec: Spec) -> None:
    """For a process that will run this job and no other."""
    if "transformers" not in sys.modules:
        for name in unneeded_packages(spec):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # These imports make millions of objects that live for good, among which there is no garbage to look for.
    gc.disable()
    pkgutil.resolve_name(STEPS[spec.step].implementation)
    settings = dict(spec).get("settings")
    if spec.models() and isinstance(settings, Stage | Evaluation) and spec.step in ("train", "evaluate"):
        pkgutil.resolve_name(settings.implementation)
    gc.freeze()
    gc.enable()
