"""Whether a stage fits the GPUs that it will run on."""

import re
from dataclasses import dataclass
from pathlib import Path

from fairl_steps.core.errors import UserError
from fairl_steps.core.runtime.gpus import output_of, visible_gpus
from fairl_steps.core.settings.load import load_site
from fairl_steps.core.settings.resources import megabytes
from fairl_steps.train.estimates import Estimate
from fairl_steps.train.jobs import TrainSpec

# In GiB, by a pattern of Slurm's name for the GPU. The first that fits is taken, and of a model's sizes the largest.
KNOWN = {
    "b300": 268, "b200": 179, "mi300": 192, "gh200": 140, "h200": 140, "h100.?nvl": 94, "h100|h800": 80,
    "a100.*40": 40, "a100|a800": 80, "pro.?6000": 96, "l40|a40|6000": 48, "v100|5090": 32,
    "a10|a30|l4|[34]090|a5000": 24, "t4": 16,
}  # fmt: skip


@dataclass(frozen=True)
class Gpu:
    name: str
    gib: float


def gpu_to_run_on(site_file: Path | None) -> Gpu | None:
    """The cluster's, if there is a site; or else the smallest of this machine's."""
    if site_file:
        site = load_site(site_file)
        name = site.gpu_type or "GPU"
        listed = next((gib for pattern, gib in KNOWN.items() if re.search(pattern, name, re.IGNORECASE)), None)
        gib = megabytes(site.gpu_memory) / 1024 if site.gpu_memory else listed
        return Gpu(name, gib) if gib else None
    if not (visible := visible_gpus()):
        return None
    query = ["--query-gpu=name,memory.total", "--format=csv,noheader,nounits", f"--id={','.join(visible)}"]
    found = re.findall(r"(?m)^(.+), (\d+)$", output_of("nvidia-smi", *query))
    return min((Gpu(name, int(mib) / 1024) for name, mib in found), key=lambda gpu: gpu.gib, default=None)


def check_gpu_memory(spec: TrainSpec, sizes: Estimate, gpu: Gpu | None) -> list[str]:
    """The whole estimate is rough, and gives a warning. The weights and the optimizer's state are certain."""
    if spec.resources.gpus == 0:
        return []
    if gpu and sizes.fixed_gib > gpu.gib:
        raise UserError(
            f"needs about {sizes.gpu_memory_gib:.0f} GiB per GPU, {sizes.fixed_gib:.0f} for weights and optimizer "
            f"alone, but one {gpu.name} has {gpu.gib:.0f}. {spec.memory_advice(activations=False)}"
        )
    gpu = gpu or Gpu("H100", KNOWN["h100|h800"])
    if sizes.gpu_memory_gib > gpu.gib:
        advice = spec.memory_advice(activations=sizes.fixed_gib < gpu.gib)
        return [f"about {sizes.gpu_memory_gib:.0f} GiB per GPU will not fit one {gpu.name} of {gpu.gib:.0f}. {advice}"]
    return []
