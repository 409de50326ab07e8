"""A plan: the jobs that a config asks for, and the names that lead to them."""

from dataclasses import dataclass, field
from pathlib import Path

from fairl_steps.core.settings.config import Config
from fairl_steps.core.specs import EndpointRef, ModelNote, ModelRef, Spec
from fairl_steps.core.store.artifacts import Store


@dataclass
class Job:
    spec: Spec
    # Ids of the jobs to finish first: the parents, and downloads.
    needs: list[str]
    # Whether `all` wants it for its own sake, and not only as a means to another job.
    wanted: bool = True
    on_submit_host: bool = False
    outdated: bool = False
    # Whether it follows a `best` that is still to be chosen. Its id and its spec then only hold its place.
    provisional: bool = False
    # The box that it is drawn in, which it shares with the other jobs of its sweep or task.
    group: str | None = None


@dataclass
class Plan:
    config: Config
    # By id, each after those that it needs.
    jobs: dict[str, Job] = field(default_factory=dict)
    # Every name that a user can give Snakemake, with the ids that it stands for.
    targets: dict[str, list[str]] = field(default_factory=dict)
    # Paths under the experiment's folder, with the ids that they lead to.
    links: dict[str, str] = field(default_factory=dict)
    models: dict[str, ModelRef | EndpointRef] = field(default_factory=dict)
    notes: dict[str, ModelNote] = field(default_factory=dict)

    def __post_init__(self) -> None:
        config = self.config
        self.results = Path(config.results).expanduser()
        self.folder = self.results / config.name
        self.store = Store(Path(config.store).expanduser() if config.store else self.results / "store")
        self.scratch = Path(config.scratch).expanduser() if config.scratch else self.store.root / ".scratch"
        # A store for jobs that leave nothing but the fact that they have passed.
        self.checks = self.scratch / "checks"

    def job(self, name: str) -> Job:
        return self.jobs[self.targets[name][0]]

    def log(self, job: Job) -> Path:
        return self.folder / "logs" / f"{job.spec.name}.log"

    def needed(self, pending: set[str]) -> set[str]:
        """Those of the `pending` jobs that `all` would run."""
        needed = {artifact for artifact in pending if self.jobs[artifact].wanted}
        for artifact in reversed(self.jobs):
            if artifact in needed:
                needed |= pending.intersection(self.jobs[artifact].needs)
        return needed
