"""What a job asks Slurm for, and which jobs of an earlier run are still there."""

import getpass
import logging
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from fairl_steps.core.runtime.layout import wanted_gpus
from fairl_steps.core.settings.resources import Site, megabytes, minutes
from fairl_steps.core.specs import Spec

MEMORY_WITHOUT_GPU = {"prepare": "4GB", "overlap": "8GB", "preflight": "16GB", "score": "16GB"}


def cpus(spec: Spec) -> int:
    computes = spec.wants_gpu or spec.step == "merge"
    return spec.resources.cpus or (max(8, 4 * wanted_gpus(spec)) if computes else 1 + (spec.step == "preflight"))


def slurm_resources(spec: Spec, site: Site, memory_factor: int = 1, time_factor: int = 1) -> dict[str, Any]:
    """Resources in the terms of Snakemake's Slurm executor."""
    asked, gpus = spec.resources, wanted_gpus(spec)
    usual = f"{48 * gpus}GB" if gpus else MEMORY_WITHOUT_GPU.get(spec.step, "48GB")
    memory = megabytes(asked.memory or usual) * memory_factor
    runtime = minutes(asked.time or ("4h" if spec.wants_gpu else "1h")) * time_factor
    resources = {
        "mem_mb": min(memory, megabytes(site.max_memory)) if site.max_memory else memory,
        "runtime": min(runtime, minutes(site.max_time)) if site.max_time else runtime,
        "cpus_per_task": cpus(spec),
        "nodes": asked.nodes,
        "slurm_partition": site.partition if gpus else site.cpu_partition or site.partition,
        "slurm_account": site.account,
    }
    if gpus:
        # One task holds all of a node's GPUs. Without the 0, the executor would start one task for each.
        resources |= {"gres": ":".join(filter(None, ["gpu", site.gpu_type, str(gpus)])), "tasks_per_gpu": 0}
    if asked.nodes > 1:
        # With `mpi` the executor leaves it to the job to call srun.
        resources |= {"mpi": "srun", "tasks": asked.nodes}
    return {name: value for name, value in resources.items() if value is not None}


class Submissions(logging.Handler):
    """Writes down the id of each job that the executor submits, for a later run to find if this one is killed."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file = file

    def emit(self, record: logging.LogRecord) -> None:
        if submitted := re.search(r"submitted with SLURM jobid (\d+)", str(record.msg)):
            with self.file.open("a") as file:
                print(submitted[1], file=file)


def live_jobs(ids: set[str], rules: set[str] | None = None) -> list[str]:
    """Those of `ids` that Slurm still holds, and that run one of `rules`, if any are given."""
    if not ids or shutil.which("squeue") is None:
        return []
    query = ["squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%i|%k"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    jobs = (line.partition("|") for line in lines)
    return [job for job, _, rule in jobs if job in ids and (rules is None or rule.removeprefix("rule_") in rules)]
