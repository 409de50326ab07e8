"""The optional packages that some settings need."""

import sys
from importlib.util import find_spec

from fairl_steps.core.specs import Spec

# By module: what pip calls it. The extras in pyproject.toml list the same.
REQUIREMENTS = {
    "bitsandbytes": "bitsandbytes>=0.50",
    "deepspeed": "deepspeed>=0.20 ninja",
    "lm_eval": "lm-eval>=0.4.13",
    "s3fs": "s3fs",
    "tensorboard": "tensorboard",
    "vllm": "vllm>=0.30,<0.36",
    "wandb": "wandb",
}


def lacking(setting: str, module: str) -> str | None:
    """What to tell the user, if a module that a setting needs is not installed."""
    if find_spec(module):
        return None
    words = " ".join(f"'{word}'" for word in REQUIREMENTS.get(module, module).split())
    linux_only = module in ("deepspeed", "vllm") and sys.platform != "linux"
    return f"{setting} needs {module}. " + ("It runs on Linux only." if linux_only else f"Run `pip install {words}`.")


def missing_packages(spec: Spec) -> list[str]:
    """For each one that a job needs and that is not installed, what to do about it."""
    found = (lacking(setting, module) for module, setting in spec.optional_packages().items())
    return [f"{spec.where}: {line}" for line in found if line]
