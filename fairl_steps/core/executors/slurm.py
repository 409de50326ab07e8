"""What a job asks Slurm for, and which jobs of an earlier run are still there."""

import getpass
import shutil
import subprocess
from pathlib import Path

from fairl_steps.core.errors import Outage
from fairl_steps.core.executors.base import Executor, Reservation
from fairl_steps.core.runtime.layout import wanted_gpus
from fairl_steps.core.settings.load import load_site
from fairl_steps.core.settings.resources import megabytes, minutes
from fairl_steps.core.specs import Spec


class Slurm(Executor):
    is_cluster = True

    def __init__(self, profiles: list[Path]) -> None:
        super().__init__(profiles)
        files = (profile / "site.yaml" for profile in reversed(profiles))
        self.site_file = next((file for file in files if file.exists()), Path("site.yaml"))
        self.site = load_site(self.site_file)

    @property
    def has_own_packages(self) -> bool:
        return bool(self.site.container or self.site.srun_options)

    def reservation(self, spec: Spec, memory_factor: int = 1, time_factor: int = 1) -> Reservation:
        asked, defaults, site, gpus = spec.resources, self.defaults[spec.step], self.site, wanted_gpus(spec)
        usual = gpus * megabytes(defaults.memory_per_gpu) if gpus else megabytes(defaults.memory)
        memory = (megabytes(asked.memory) if asked.memory else usual) * memory_factor
        runtime = minutes(asked.time or defaults.time) * time_factor
        resources: dict[str, int | str | None] = {
            "mem_mb": min(memory, megabytes(site.max_memory)) if site.max_memory else memory,
            "runtime": min(runtime, minutes(site.max_time)) if site.max_time else runtime,
            "cpus_per_task": self.cpus(spec),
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


def live_jobs(ids: set[str], rules: set[str] | None = None) -> list[str]:
    """Those of `ids` that Slurm still holds, and that run one of `rules`, if any are given."""
    if not ids or shutil.which("squeue") is None:
        return []
    query = ["squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%i|%k"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if answer.returncode:
        cause = " ".join(answer.stderr.split()) or f"status {answer.returncode}"
        raise Outage(f"squeue failed ({cause}), so an earlier run's jobs may still be queued. Try again later.")
    jobs = (line.partition("|") for line in answer.stdout.splitlines())
    return [job for job, _, rule in jobs if job in ids and (rules is None or rule.removeprefix("rule_") in rules)]
