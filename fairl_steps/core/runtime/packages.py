"""The optional packages that some settings need."""

import os
import shlex
import shutil
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

from fairl_steps.core.settings.resources import Vllm
from fairl_steps.core.settings.services import expand
from fairl_steps.core.specs import Spec

# By module: what pip calls it. The extras in pyproject.toml list the same.
REQUIREMENTS = {
    "bitsandbytes": "bitsandbytes>=0.50",
    "deepspeed": "deepspeed>=0.20 ninja",
    "lm_eval": "lm-eval>=0.4.13",
    "ray": "ray[default]>=2.61",
    "s3fs": "s3fs",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
}
NO_VLLM = (
    "`backend: vllm` needs vllm. Give it an environment of its own, with `python -m venv vllm && vllm/bin/pip install "
    "vllm`, and add `vllm: vllm/bin/vllm` to the config."
)


def vllm_command(settings: Vllm) -> list[str] | None:
    if settings.command:
        return [os.path.expanduser(word) for word in shlex.split(expand(settings.command))]
    # Not `find_spec`, which a job that hides its slow imports would mislead.
    if PathFinder.find_spec("vllm"):
        return [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    return ["vllm"] if shutil.which("vllm") else None


def lacking(setting: str, module: str) -> str | None:
    """What to tell the user, if a module that a setting needs is not installed."""
    if find_spec(module):
        return None
    words = " ".join(f"'{word}'" for word in REQUIREMENTS.get(module, module).split())
    linux_only = module == "deepspeed" and sys.platform != "linux"
    return f"{setting} needs {module}. " + ("It runs on Linux only." if linux_only else f"Run `pip install {words}`.")


def missing_packages(spec: Spec) -> list[str]:
    """For each one that a job needs and that is not installed, what to do about it."""
    found = (lacking(setting, module) for module, setting in spec.optional_packages().items())
    missing = [f"{spec.where}: {line}" for line in found if line]
    if spec.vllm and spec.step != "doctor" and not vllm_command(spec.vllm):
        missing.append(f"{spec.where}: {NO_VLLM}")
    return missing
