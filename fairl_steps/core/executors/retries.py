"""Whether a failed job is tried again, and with what: its cause decides."""

from pathlib import Path

from fairl_steps.core.files import read_json_or
from fairl_steps.core.progress import say

PERMANENT = ("input", "gpu_memory", "disk", "crash")
RETRIES_WITHOUT_PROGRESS = 2


class Attempts:
    """The failures of one job in this run."""

    def __init__(self, name: str, outcome: Path, progress: Path, log: Path, on_cluster: bool = False) -> None:
        self.name, self.outcome, self.log, self.on_cluster = name, outcome, log, on_cluster
        self.follow(progress)
        self.retries_without_progress = 0
        self.factors = {"memory": 1, "time": 1}
        self.decisions: dict[int, bool] = {}
        self.final_error = ""
        # What the executor said of the last failure. It is all that is known of a job that never started.
        self.executor_message = ""

    def follow(self, progress: Path) -> None:
        self.progress, self.saved = progress, read_json_or(progress, None)

    def again(self, attempt: int) -> bool:
        if attempt not in self.decisions:
            self.decisions[attempt] = self._decide()
        return self.decisions[attempt]

    def _decide(self) -> bool:
        unknown = {
            "cause": "killed",
            "message": f"The job was killed, or never started. {self.executor_message}".strip(),
        }
        outcome = read_json_or(self.outcome, unknown)
        self.outcome.unlink(missing_ok=True)
        cause, saved = outcome["cause"], read_json_or(self.progress, None)
        progressed, self.saved = saved != self.saved, saved
        self.retries_without_progress = 0 if progressed else self.retries_without_progress + 1
        # On a workstation nothing preempts a job and no resource can grow, so a stop is the user's own.
        hopeless = cause in PERMANENT or (not self.on_cluster and cause in ("memory", "interrupted", "time"))
        if hopeless or self.retries_without_progress > RETRIES_WITHOUT_PROGRESS:
            self.final_error = f"{self.name} failed: {outcome['message']}\nIts log is {self.log}"
            first_line = outcome["message"].partition("\n")[0]
            say(f"{self.name} failed: {first_line}")
            return False
        grown = cause == "memory" or (cause == "time" and not progressed)
        if grown:
            self.factors[cause] *= 2
        say(f"{self.name}: {outcome['message']} Trying again{f' with twice the {cause}' if grown else ''}.")
        return True
