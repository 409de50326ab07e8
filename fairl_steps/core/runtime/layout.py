"""Fits a job's `resources` to the machine that it finds itself on."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from pydantic import BaseModel

from fairl_steps.core.progress import say, warn
from fairl_steps.core.settings.resources import Strategy, minutes
from fairl_steps.core.specs import Spec
from fairl_steps.core.store.locks import try_lock


class Layout(BaseModel):
    """What a job really runs on. The supervisor decides it, and hands it to the workers."""

    nodes: int = 1
    processes: int = 1
    gpus: int = 0
    rollout_gpus: int = 0
    strategy: Strategy = "ddp"
    tensor_parallel: int = 1
    context_parallel: int = 1
    deadline: float | None = None

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes - self.rollout_gpus

    @property
    def distributed(self) -> bool:
        return self.world_size > 1 or self.strategy != "ddp" or self.rollout_gpus > 0

    @property
    def uses_deepspeed(self) -> bool:
        return self.strategy.startswith("zero")

    @classmethod
    def current(cls) -> "Layout":
        return cls.model_validate_json(os.environ.get("FAIRL_LAYOUT", "{}"))


def on_cluster(spec: Spec) -> bool:
    return spec.site is not None and "SLURM_JOB_ID" in os.environ


def wanted_gpus(spec: Spec) -> int:
    return int(spec.wants_gpu) if spec.resources.gpus is None else spec.resources.gpus


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        listed = ",".join(_output("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split())
    return [gpu for gpu in listed.split(",") if gpu not in ("", "-1", "NoDevFiles")]


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _deadline(spec: Spec) -> float | None:
    if "FAIRL_DEADLINE" in os.environ:
        return float(os.environ["FAIRL_DEADLINE"])
    if not on_cluster(spec):
        return None
    left = _output("squeue", "--noheader", "--jobs", os.environ["SLURM_JOB_ID"], "--format=%L").strip()
    if not left[:1].isdigit():
        return None
    *hours, whole_minutes, seconds = left.split(":")
    whole_hours = minutes(f"{hours[0]}:00:00") if hours else 0
    return time.time() + (whole_hours + int(whole_minutes)) * 60 + int(seconds)


def fit(spec: Spec) -> Layout:
    """The layout that was asked for, or as much of it as a single machine has."""
    asked = spec.resources
    gpus, nodes = wanted_gpus(spec), asked.nodes
    if not on_cluster(spec):
        gpus, nodes = min(gpus, len(visible_gpus())) if gpus else 0, 1
        if asked.nodes > 1 or gpus < (asked.gpus or 0):
            warn(f"asked for {asked.nodes} node(s) with {wanted_gpus(spec)} GPU(s); running on one with {gpus}.")
    processes = min(asked.processes or gpus, gpus) if gpus else asked.processes or 1
    layout = Layout(nodes=nodes, processes=processes, gpus=gpus, deadline=_deadline(spec))
    if asked.rollout_gpus < min(gpus, processes):
        layout.rollout_gpus = asked.rollout_gpus
    elif asked.rollout_gpus:
        warn("too few GPUs to set any aside for rollouts; vLLM shares those that train.")
    if gpus or layout.world_size > 1:
        layout.strategy = asked.strategy
    elif asked.strategy != "ddp":
        warn(f"one CPU process has nothing to shard, so {asked.strategy} is not used.")
    if layout.world_size % (asked.tensor_parallel * asked.context_parallel) == 0:
        layout.tensor_parallel, layout.context_parallel = asked.tensor_parallel, asked.context_parallel
    else:
        warn(f"{layout.world_size} process(es) cannot be split for tensor or context parallelism, so it is not used.")
    return layout


def claim_gpus(count: int, held: ExitStack) -> list[str]:
    """Wait until `count` of this machine's GPUs are free of other fairl jobs, and hold them until `held` closes."""
    # Not TMPDIR: every user and run on the machine must meet in one folder.
    folder = Path(os.environ.get("FAIRL_GPU_LOCKS") or ("/tmp" if Path("/tmp").is_dir() else tempfile.gettempdir()))
    gpus, announced = visible_gpus(), False
    listing = _output("nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader")
    uuids = dict(line.split(", ") for line in listing.splitlines())
    while True:
        with ExitStack() as attempt:
            claimed: list[str] = []
            for gpu in gpus:
                if len(claimed) < count and (file := try_lock(folder / f"fairl-gpu-{uuids.get(gpu, gpu)}.lock")):
                    attempt.enter_context(file)
                    claimed.append(gpu)
            if len(claimed) == count:
                held.enter_context(attempt.pop_all())
                return claimed
        if not announced:
            say(f"waiting for {count} free GPU(s)")
            announced = True
        time.sleep(0.5)
