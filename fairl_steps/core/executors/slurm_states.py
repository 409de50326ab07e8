"""What Slurm says of submitted jobs, and what that means for them."""

import getpass
import os
import re
import subprocess
from dataclasses import dataclass
from typing import Any

from fairl_steps.core.errors import Outage
from fairl_steps.core.executors.retries import Ending
from fairl_steps.core.runtime.gpus import output_of

ENDINGS = {
    "TIMEOUT": Ending("time", "The job reached its time limit."),
    "OUT_OF_MEMORY": Ending("memory", "Slurm killed the job for using too much memory. Raise `resources.memory`."),
    "PREEMPTED": Ending("interrupted", "Slurm preempted the job.", is_free=True),
    "CANCELLED": Ending("interrupted", "The job was cancelled."),
    "NODE_FAIL": Ending("killed", "A node of the job failed."),
    "BOOT_FAIL": Ending("killed", "A node of the job did not start."),
    "DEADLINE": Ending("input", "The job could not start before its deadline."),
    "FAILED": Ending("killed", "The job ended without saying why: it was killed, or could not start."),
}
FORGOTTEN = Ending("killed", "The job ended without a result, and Slurm no longer knows why.")
# Reasons for which a queued job waits for good.
NEVER_STARTS = re.compile(
    "Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid|NotAllowed|PerJob|PerNode|QOSMin|"
    "JobHeldAdmin|ReservationDeleted"
)
# Reasons for which Slurm holds a job after a node has failed to launch it. A new job would run.
HELD_AFTER_A_FAILURE = re.compile("[Rr]equeued.held|MaxRequeue")
# Refusals of sbatch that pass by themselves.
QUEUE_IS_FULL = re.compile("MaxSubmit|SubmitJob|temporarily un|queue full")
CONTROLLER_IS_DOWN = re.compile("Unable to contact|timed out|Connection refused|standby mode|Zero Bytes")


@dataclass(frozen=True)
class State:
    name: str
    reason: str = ""
    nodes: str = ""


def without_filters() -> dict[str, str]:
    """The environment for squeue, since variables such as SQUEUE_PARTITION would hide jobs."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}


def queue(clusters: set[str], *options: str) -> dict[str, State]:
    """The user's jobs by their ids. Raises `Outage` if the controller does not answer."""
    query = [
        "squeue",
        "--all",
        "--noheader",
        "--array",
        f"--user={getpass.getuser()}",
        "--format=%i|%T|%r|%N",
        *options,
    ]
    found: dict[str, Any] = {}
    for where in [[], *([f"--clusters={name}"] for name in clusters)]:
        try:
            answer = subprocess.run(
                [*query, *where], capture_output=True, text=True, timeout=120, check=True, env=without_filters()
            )
        except subprocess.SubprocessError as error:
            cause = " ".join(str(getattr(error, "stderr", None) or "no answer").split())
            raise Outage(f"squeue failed ({cause})") from None
        rows = (line.split("|") for line in answer.stdout.splitlines() if line.count("|") == 3)
        found |= {job: State(*fields) for job, *fields in rows}
    return found


def accounted_state(job: str) -> str | None:
    """From accounting, if the site has it. A job that has merely failed may have a step that ran out of memory."""
    lines = output_of("sacct", "--noheader", "--parsable2", "--format=State", f"--jobs={job}").splitlines()
    states = [line.split()[0] for line in lines if line.strip()]
    if states[:1] == ["FAILED"] and "OUT_OF_MEMORY" in states:
        return "OUT_OF_MEMORY"
    return states[0] if states else None


def seconds_remembered() -> int:
    """For how long squeue lists a job that has ended."""
    found = re.search(r"MinJobAge\s*=\s*(\d+)", output_of("scontrol", "show", "config"))
    return int(found[1]) or 300 if found else 300
