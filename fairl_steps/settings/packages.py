"""The optional packages that some settings need."""

from importlib.util import find_spec

from fairl_steps.settings.specs import Spec


def missing_packages(spec: Spec) -> list[str]:
    """For each one that a job needs and that is not installed, what to do about it."""
    settings = getattr(spec, "settings", None)
    needs = [
        (getattr(settings, "quantize", None), "`quantize`", "bitsandbytes", "quantize"),
        (spec.resources.zero_stage, f"`strategy: {spec.resources.strategy}`", "deepspeed", "deepspeed"),
        (getattr(settings, "backend", None) == "vllm", "`backend: vllm`", "vllm", "vllm"),
    ]
    return [
        f"{spec.where}: {setting} needs {package}. In fairl's folder, run `pip install -e '.[{extra}]'`."
        for needed, setting, package, extra in needs
        if needed and find_spec(package) is None
    ]
