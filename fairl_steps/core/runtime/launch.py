"""Starts a job's workers: directly, through torchrun, or through srun and torchrun, inside the site's set-up."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from fairl_steps.core.errors import Cause
from fairl_steps.core.runtime.gpus import claim_gpus
from fairl_steps.core.runtime.layout import Layout, fit, on_cluster
from fairl_steps.core.settings.load import load_site
from fairl_steps.core.settings.resources import Site
from fairl_steps.core.specs import Spec
from fairl_steps.core.step import STEPS
from fairl_steps.core.store.locks import die_with_parent

WORKER_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONHASHSEED": "0",
    # Otherwise each pass on a CPU gives its tensors' pages back to the kernel, and faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "THP_MEM_ALLOC_ENABLE": "1",
}
# How long the other ranks have to end once one has failed.
PATIENCE = 20


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def command(spec: Spec, spec_file: Path, layout: Layout, site: Site) -> list[str]:
    python = site.python or sys.executable
    words = ["-m", STEPS[spec.step].module(), str(spec_file), "--worker"]
    if layout.distributed:
        host = socket.gethostname() if layout.nodes > 1 else "127.0.0.1"
        words = ["-m", "fairl_steps.core.runtime.node", host, str(free_port()), *words]
    words = [python, *words]
    if site.setup or site.container:
        # `exec`, or the shell would die of SIGTERM and take the worker with it before it has saved.
        script = ["set -e", *site.setup, f"exec {site.container or ''} {shlex.join(words)}"]
        words = ["bash", "-c", "\n".join(script)]
    if layout.nodes > 1 or site.srun_options:
        tasks = [f"--nodes={layout.nodes}", f"--ntasks={layout.nodes}", "--ntasks-per-node=1", "--overlap"]
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK") or spec.resources.cpus:
            tasks.append(f"--cpus-per-task={cpus}")
        words = ["srun", *tasks, "--kill-on-bad-exit=1", "--export=ALL", *shlex.split(site.srun_options or ""), *words]
    return words


def _memory_kills() -> int:
    """How many processes the kernel has killed in this job's control group for lack of memory."""
    try:
        groups = [line.split(":", 2)[2].lstrip("/") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return 0
    root = Path("/sys/fs/cgroup")
    files = {file for g in groups for file in (root / g / "memory.events", root / "memory" / g / "memory.oom_control")}
    lines = [line for file in files if os.access(file, os.R_OK) for line in file.read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))


def _wait(child: "subprocess.Popen[bytes]", spec: Spec) -> int:
    """Once one rank has failed, the others may be stuck waiting for it, where no signal reaches them."""
    a_rank_failed = False
    while True:
        try:
            return child.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            if a_rank_failed:
                child.kill()
            a_rank_failed = any(spec.work.glob("failure-*.json"))


def run_workers(spec: Spec, spec_file: Path, threads: int | None = None) -> Cause | None:
    """Run the workers to their end. Returns None if they succeeded, else the cause as it looks from outside."""
    layout, site = fit(spec), load_site(spec.site) if on_cluster(spec) else Site()
    environment = WORKER_ENVIRONMENT | dict(os.environ) | site.env | {"FAIRL_LAYOUT": layout.model_dump_json()}
    # DeepSpeed compiles its CPU optimizer with the ninja that is installed beside Python.
    environment["PATH"] = os.pathsep.join([environment.get("PATH", ""), str(Path(sys.executable).parent)])
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    if layout.processes > 1:
        cores = int(environment.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
        environment["OMP_NUM_THREADS"] = str(max(1, cores // layout.processes))
    stop_requests: list[int] = []
    kills_before = _memory_kills()
    with ExitStack() as held:
        if not layout.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        elif not on_cluster(spec):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(claim_gpus(layout.gpus, held))
        words = command(spec, spec_file, layout, site)
        child = subprocess.Popen(words, env=environment, preexec_fn=die_with_parent)

        def pass_on(number: int, _: object) -> None:
            stop_requests.append(number)
            # Slurm signals the workers itself, and srun would answer a signal by killing them outright.
            if words[0] != "srun":
                child.send_signal(signal.SIGTERM)

        for number in (signal.SIGTERM, signal.SIGINT):
            held.callback(signal.signal, number, signal.signal(number, pass_on))
        status = _wait(child, spec)
    if status == 0:
        return None
    if _memory_kills() > kills_before:
        return "memory"
    if layout.deadline and time.time() > layout.deadline - 5:
        return "time"
    if stop_requests or status == -signal.SIGTERM:
        return "interrupted"
    return "killed"
