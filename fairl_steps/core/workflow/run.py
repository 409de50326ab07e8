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
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from fairl_steps.core.errors import UserError
from fairl_steps.core.executors.retries import Attempts, Retries
from fairl_steps.core.executors.slurm import Submissions, cpus, live_jobs, slurm_resources
from fairl_steps.core.files import atomic, hash_value, write_json
from fairl_steps.core.plan.graph import Job, Plan
from fairl_steps.core.progress import quiet, say
from fairl_steps.core.runtime.entry import outcome_file
from fairl_steps.core.runtime.packages import missing_packages
from fairl_steps.core.settings.resources import Site
from fairl_steps.core.store.links import update_links
from fairl_steps.core.store.locks import try_lock
from fairl_steps.core.store.records import submitted_jobs
from fairl_steps.core.workflow.rules import Rule, Rules
from fairl_steps.core.workflow.terminal import Watcher
from fairl_steps.report.summary import summarize

# Names the file from which the processes that Snakemake starts take their rules, so that they never read the config.
FROZEN = "FAIRL_RULES"
# Gives the plan, and the ids of its pending jobs, once these names under `best` have been chosen.
Planner = Callable[[set[str]], tuple[Plan, set[str]]]


class Run(Rules):
    def __init__(self, planner: Planner, site: Site | None, rule_name: Callable[[str], str]) -> None:
        """`site` is given under Slurm. `rule_name` gives the name that another workflow has for a job."""
        self.planner, self.site, self.rule_name = planner, site, rule_name
        self.plan, self.pending = plan, pending = planner(set())
        self.folder = plan.folder / ".runs" / uuid.uuid4().hex[:8]
        self.receipts = {artifact: str(self.folder / job.spec.name) for artifact, job in plan.jobs.items()}
        self.by_name = {job.spec.name: job for job in plan.jobs.values()}
        self.choices = {name: Path(self.receipts[plan.job(name).spec.id]) for name in plan.config.best}
        self.chosen: set[str] = set()
        self.spec_files: dict[str, Path] = {}
        self.updating = threading.RLock()
        self.attempts: dict[str, Attempts] = {}
        self.lock: IO[bytes] | None = None
        self.watcher: Watcher | None = None
        self.linked: set[str] | None = None

        self.folder.mkdir(parents=True)
        atexit.register(self._tidy)
        for artifact, receipt in self.receipts.items():  # In order, so that none is older than those it follows.
            if artifact not in pending:
                Path(receipt).touch()
        aliases = {name: ids for name, ids in plan.targets.items() if name not in self.by_name}
        super().__init__(
            jobs=[self._rule(job) for job in plan.jobs.values()],
            shelf=str(plan.folder / ".inputs"),
            links=plan.links,
            aliases={name: [self.receipts[artifact] for artifact in ids] for name, ids in aliases.items()},
            wanted=[self.receipts[artifact] for artifact, job in plan.jobs.items() if job.wanted],
            awaited={artifact: self.receipts[artifact] for artifact in plan.links.values() if artifact in pending},
        )

    def _rule(self, job: Job) -> Rule:
        spec, receipt, site, log = job.spec, self.receipts[job.spec.id], self.site, self.plan.log(job)
        rule = Rule(spec.name, spec.step, receipt, "", str(log), cpus(spec), job.on_submit_host, {})
        rule.done = spec.id not in self.pending
        # A finished job stays finished when a download or a removed merge is made again for another.
        rule.needs = [self.receipts[need] for need in job.needs if not (rule.done and need in self.pending)]
        if job.on_submit_host:
            spec.site = None
        # Named by content, so that a later run never changes what a queued job will read.
        name = f"{spec.name}-{self.folder.name if job.provisional else hash_value(spec.model_dump_json())[:8]}.json"
        self.spec_files[spec.name] = file = self.plan.folder / "specs" / name

        def once_chosen(wildcards: Any) -> str:
            """Snakemake asks again when the job is ready to run."""
            self._follow_choices()
            return str(file)

        rule.spec_file = once_chosen if job.provisional else str(file)
        attempts = Attempts(spec.name, outcome_file(Path(receipt)), spec.progress_file, log, site is not None)
        self.attempts[spec.name], rule.retries = attempts, Retries(attempts)
        if site and not rule.local:

            def grown(name: str) -> Callable[..., int]:
                return lambda wildcards, attempt: slurm_resources(spec, site, *attempts.factors.values())[name]

            rule.resources = slurm_resources(spec, site) | {name: grown(name) for name in ("mem_mb", "runtime")}
        return rule

    def _write_spec(self, job: Job, name: str) -> None:
        if not (job.provisional or self.spec_files[name].exists()):
            with atomic(self.spec_files[name]) as file:
                file.write(job.spec.model_dump_json(indent=2))

    def _follow_choices(self) -> None:
        """Once a `best` is chosen, give the jobs that follow it their real specs."""
        with self.updating:
            chosen = {name for name, receipt in self.choices.items() if receipt.exists()}
            if self.lock is None or chosen == self.chosen:
                return
            with quiet():
                self.chosen, self.plan = chosen, self.planner(chosen)[0]
            for name in [name for name, job in self.by_name.items() if job.provisional]:
                # A stage that turns out to equal an earlier one shares that one's check.
                job = self.by_name[name] = self.plan.job(name if name in self.plan.targets else "preflight")
                job.spec.site = None if job.on_submit_host else job.spec.site
                self.attempts[name].follow(job.spec.progress_file)
                self._write_spec(job, name)

    def link_if_idle(self) -> None:
        """Bring the links up to date now, since Snakemake calls no hook when it has nothing to do."""
        if held := try_lock(self.plan.folder / ".lock"):
            with held:
                self._link()

    def _link(self) -> None:
        with self.updating:
            self._follow_choices()
            made = (rule.name for rule in self.jobs if rule.done or Path(rule.receipt).exists())
            unfinished = self.plan.jobs.keys() - {self.by_name[name].spec.id for name in made}
            if unfinished != self.linked:
                update_links(self.plan, unfinished)
                self.linked = unfinished

    def result(self, path: str) -> str:
        link = Path(super().result(path))
        if link.parent.name not in self.awaited and not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(self.target(link.name))
        return str(link)

    def target(self, flattened: str) -> str:
        """What such a link leads to, now that its result is finished."""
        self._follow_choices()
        link = self.link_of(path := flattened.replace("+", "/"))
        stored = (self.plan.store.root / self.plan.links[link]).resolve() / Path(path).relative_to(link)
        return os.path.relpath(stored, Path(self.shelf).resolve() / "kind" / "id")

    def start(self) -> None:
        """Called before the first job."""
        # A container has packages of its own, which the pre-flight job checks from inside it.
        contained = self.site and (self.site.container or self.site.srun_options)
        jobs = [self.plan.jobs[artifact] for artifact in sorted(self.pending)]
        specs = [job.spec for job in jobs if job.on_submit_host or not contained]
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
        for rule in self.jobs:
            self._write_spec(job := self.by_name[rule.name], rule.name)
            resources = slurm_resources(job.spec, self.site) if self.site and not rule.local else {}
            plain = {"spec_file": str(self.spec_files[rule.name]), "resources": resources, "needs": [], "retries": 0}
            frozen.append(vars(rule) | plain)
        write_json(self.folder / ".rules.json", {"jobs": frozen, "shelf": self.shelf, "links": self.links})
        os.environ[FROZEN] = str(self.folder.absolute() / ".rules.json")
        self.watcher = Watcher({rule.name: Path(rule.log) for rule in self.jobs if not rule.done}, self._link)
        self.watcher.start()

    def _outlast_earlier_runs(self) -> None:
        """Wait for the Slurm jobs of a run that was killed, then plan again with what they have made."""
        abandoned = [marker.parent for marker in self.folder.parent.glob("*/.started")]
        names = {self.rule_name(rule.name) for rule in self.jobs if not rule.done}
        submitted = submitted_jobs(self.plan.folder)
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
        """Called after the last job."""
        if self.watcher is None:
            return
        self.watcher.stop()
        if succeeded:
            (self.folder / ".started").unlink()
        if succeeded or (self.plan.folder / "report").exists():  # A gate fails the run after everything is made.
            print(summarize(self.plan.folder, list(self.plan.links)), flush=True)
        for attempts in self.attempts.values():
            if attempts.final_error:
                print(f"\n{attempts.final_error}\n", file=sys.stderr, flush=True)

    def _tidy(self) -> None:
        # The folder of a run that did not succeed stays, since jobs that outlive it still use it.
        if not (self.folder / ".started").exists():
            shutil.rmtree(self.folder, ignore_errors=True)
