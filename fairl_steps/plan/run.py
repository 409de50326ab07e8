"""One invocation of Snakemake: its rules, receipts and lock, and what happens at its start and end.

Every invocation has a folder of receipts of its own, filled in from the store. So the store alone says what is done,
and nothing that Snakemake remembers of an earlier run (locks, times, parameters, unfinished outputs) can rerun a job.
"""

import atexit
import logging
import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from fairl_steps.errors import UserError
from fairl_steps.files import atomic, hash_value, write_json
from fairl_steps.jobs.entry import outcome_file
from fairl_steps.jobs.locks import try_lock
from fairl_steps.plan.build import Job, Plan
from fairl_steps.plan.links import update_links
from fairl_steps.plan.retries import Attempts, Retries
from fairl_steps.plan.slurm import Submissions, cpus, live_jobs, slurm_resources
from fairl_steps.plan.watch import Watcher
from fairl_steps.progress import say
from fairl_steps.report.summary import summarize
from fairl_steps.settings.packages import missing_packages
from fairl_steps.settings.resources import Site


@dataclass
class Rule:
    name: str
    step: str
    receipt: str
    spec_file: str
    log: str
    threads: int
    local: bool
    resources: dict[str, Any]
    needs: list[str] = field(default_factory=list)
    done: bool = False
    retries: int = 0


@dataclass
class Rules:
    """What the Snakefile defines."""

    jobs: list[Rule]
    aliases: dict[str, list[str]] = field(default_factory=dict)
    wanted: list[str] = field(default_factory=list)
    python: str = sys.executable

    def start(self) -> None:
        """Called before the first job."""

    def finish(self, succeeded: bool) -> None:
        """Called after the last job."""


class Run(Rules):
    def __init__(self, plan: Plan, pending: set[str], site: Site | None, freeze: Callable[[Path], None]) -> None:
        """`site` is given under Slurm. `freeze` makes queued jobs read the file that it is given, not the config."""
        self.plan, self.pending, self.site, self.freeze = plan, pending, site, freeze
        self.folder = plan.folder / ".runs" / uuid.uuid4().hex[:8]
        self.attempts: list[Attempts] = []
        self.lock: IO[bytes] | None = None
        self.watcher: Watcher | None = None
        self.linked: set[str] | None = None
        self.folder.mkdir(parents=True)
        atexit.register(self._tidy)
        for artifact in plan.jobs:  # In order, so that no receipt is older than those it follows.
            if artifact not in pending:
                self._receipt(artifact).touch()
        names = {job.spec.name for job in plan.jobs.values()}
        super().__init__(
            jobs=[self._rule(job) for job in plan.jobs.values()],
            aliases={name: self._receipts(ids) for name, ids in plan.targets.items() if name not in names},
            wanted=self._receipts([artifact for artifact, job in plan.jobs.items() if job.wanted]),
        )

    def _receipt(self, artifact: str) -> Path:
        return self.folder / self.plan.jobs[artifact].spec.name

    def _receipts(self, artifacts: list[str]) -> list[str]:
        return [str(self._receipt(artifact)) for artifact in artifacts]

    def _rule(self, job: Job) -> Rule:
        spec, receipt, site = job.spec, self._receipt(job.spec.id), self.site
        log = self.plan.folder / "logs" / f"{spec.name}.log"
        rule = Rule(spec.name, spec.step, str(receipt), "", str(log), cpus(spec), job.on_submit_host, {})
        rule.done = spec.id not in self.pending
        # A finished job stays finished when a download or a removed merge is made again for another.
        rule.needs = self._receipts([need for need in job.needs if not (rule.done and need in self.pending)])
        if job.on_submit_host:
            spec.site = None
        # Named by content, so that a later run never changes what a queued job will read.
        rule.spec_file = str(self.plan.folder / "specs" / f"{spec.name}-{hash_value(spec.model_dump_json())[:8]}.json")
        attempts = Attempts(spec.name, outcome_file(receipt), spec.progress_file, log, site is not None)
        self.attempts.append(attempts)
        rule.retries = Retries(attempts)
        if site and not rule.local:

            def grown(name: str) -> Callable[..., int]:
                return lambda wildcards, attempt: slurm_resources(spec, site, *attempts.factors.values())[name]

            rule.resources = slurm_resources(spec, site) | {name: grown(name) for name in ("mem_mb", "runtime")}
        return rule

    def link_if_idle(self) -> None:
        """Bring the links up to date now, since Snakemake calls no hook when it has nothing to do."""
        if held := try_lock(self.plan.folder / ".lock"):
            with held:
                self._link()

    def _link(self) -> None:
        unfinished = {artifact for artifact in self.pending if not self._receipt(artifact).exists()}
        if unfinished != self.linked:
            update_links(self.plan, unfinished)
            self.linked = unfinished

    def start(self) -> None:
        # A container has packages of its own, which the pre-flight job checks from inside it.
        if not (self.site and (self.site.container or self.site.srun_options)):
            specs = [job.spec for job in self.plan.jobs.values() if job.spec.id in self.pending]
            if missing := [line for spec in specs for line in missing_packages(spec)]:
                raise UserError("\n".join(dict.fromkeys(missing)))
        self.lock = try_lock(self.plan.folder / ".lock")
        if self.lock is None:
            raise UserError(
                f"Another run of '{self.plan.config.name}' is live in {self.plan.folder}. Wait, or stop it."
            )
        self._outlast_earlier_runs()
        (self.folder / ".started").touch()
        logging.getLogger("snakemake.logging").addHandler(Submissions(self.folder / ".started"))
        (self.plan.folder / "logs").mkdir(exist_ok=True)
        frozen = []
        for rule, job in zip(self.jobs, self.plan.jobs.values(), strict=True):
            if not Path(rule.spec_file).exists():
                with atomic(Path(rule.spec_file)) as file:
                    file.write(job.spec.model_dump_json(indent=2))
            resources = slurm_resources(job.spec, self.site) if self.site and not rule.local else {}
            frozen.append(vars(rule) | {"resources": resources, "needs": [], "retries": 0})
        write_json(self.folder / ".rules.json", {"frozen_rules": frozen})
        self.freeze(self.folder / ".rules.json")
        self.watcher = Watcher({rule.name: Path(rule.log) for rule in self.jobs if not rule.done}, self._link)
        self.watcher.start()

    def _outlast_earlier_runs(self) -> None:
        """Wait for the Slurm jobs of a run that was killed, then plan again with what they have made."""
        abandoned = [marker.parent for marker in self.folder.parent.glob("*/.started")]
        names = {rule.name for rule in self.jobs if not rule.done}
        submitted = {job for folder in abandoned for job in (folder / ".started").read_text().split()}
        if jobs := live_jobs(submitted, names):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Snakemake's handler would wait for this hook.
            say(f"An earlier run left Slurm jobs {', '.join(jobs)}. Waiting for them; `scancel` ends the wait.")
            while live_jobs(submitted, names):
                time.sleep(5)
            shutil.rmtree(self.folder)
            os.execv(sys.executable, sys.orig_argv)
        for folder in abandoned:
            shutil.rmtree(folder, ignore_errors=True)

    def finish(self, succeeded: bool) -> None:
        if self.watcher is None:
            return
        self.watcher.stop()
        if succeeded:
            (self.folder / ".started").unlink()
            print(summarize(self.plan.folder, list(self.plan.links)), flush=True)
        for attempts in self.attempts:
            if attempts.last_words:
                print(f"\n{attempts.last_words}\n", file=sys.stderr, flush=True)

    def _tidy(self) -> None:
        # The folder of a run that did not succeed stays, since jobs that outlive it still use it.
        if not (self.folder / ".started").exists():
            shutil.rmtree(self.folder, ignore_errors=True)
