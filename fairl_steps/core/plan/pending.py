"""Decides which of a plan's jobs have to run, and puts the pre-flight job before those that need a GPU."""

import time
from collections.abc import Collection
from typing import Any

from fairl_steps.core.errors import UserError
from fairl_steps.core.files import hash_value
from fairl_steps.core.plan.fingerprint import VERSIONS, fingerprint
from fairl_steps.core.plan.graph import Job, Plan
from fairl_steps.core.progress import say
from fairl_steps.core.runtime.supervisor import reusable
from fairl_steps.core.specs import FetchSpec, PreflightSpec, ScoreSpec, Spec, TaskSpec, TrainSpec
from fairl_steps.core.store.artifacts import Store


def schedule(plan: Plan, forced: Collection[str]) -> set[str]:
    """The ids of the jobs whose result is missing, forced, or made from a parent that will be or has been rebuilt."""
    rebuilt = set(plan.jobs) if "*" in forced else {job for name in forced for job in plan.targets.get(name, [])}
    pending: set[str] = set()
    changing: set[str] = set()
    for artifact, job in plan.jobs.items():
        spec = job.spec
        manifest = Store(spec.store).manifest(artifact)
        if artifact in rebuilt or (
            isinstance(spec, FetchSpec)
            and manifest
            and not all((spec.model.folder / f).exists() for f in manifest["files"])
        ):
            spec.rebuild_before = time.time()
        elif manifest and (
            gone := [name for name in manifest["outputs"] if not (spec.store / artifact / name).exists()]
        ):
            if isinstance(spec, TrainSpec):
                fix = f"Put it back, or train the stage again with `-R {spec.name}`."
                raise UserError(f"{spec.store / artifact / gone[0]} is missing. {fix}")
            spec.rebuild_before = time.time()
        if manifest and changing.intersection(spec.parents):
            spec.follows_parents = True
            changing.add(artifact)
        elif spec.rebuild_before or (manifest is None and isinstance(spec, TrainSpec)):
            changing.add(artifact)
        stale = manifest is not None and plan.store.parents_changed(manifest)
        if manifest is None or artifact in changing or (stale and spec.follows_parents):
            pending.add(artifact)
        elif stale:
            say(f"{spec.name} is kept, though a parent has been rebuilt since. `-R {spec.name}` trains it again.")
    if outdated := [job.spec.name for job in plan.jobs.values() if job.outdated]:
        say(f"A fix to fairl would change these results: {', '.join(outdated)}.")
        say("They are kept. Rebuild one with `-R <name>`, or all with `--config rebuild_outdated=true`.")
    for check in add_preflights(plan, pending, "preflight" in forced):
        if not reusable(check, Store(check.store)):
            pending.add(check.id)
    return pending


def _preflight(plan: Plan, name: str, specs: list[Spec], **values: Any) -> PreflightSpec:
    checked = [spec.model_dump(mode="json", include={"id", "settings"}) for spec in specs]
    version = VERSIONS.get("preflight", 1)
    spec = PreflightSpec(
        name=name,
        step="preflight",
        id=fingerprint("preflight", version, {"jobs": hash_value(checked), "later": values.get("later")}),
        version=version,
        where="preflight",
        store=plan.checks,
        scratch=plan.scratch,
        site=specs[0].site if specs else None,
        stages=[spec for spec in specs if isinstance(spec, TrainSpec)],
        tasks=[spec for spec in specs if isinstance(spec, TaskSpec)],
        scorings=[spec for spec in specs if isinstance(spec, ScoreSpec)],
        **values,
    )
    plan.targets[name] = [spec.id]
    return spec


def add_preflights(plan: Plan, pending: set[str], forced: bool) -> list[PreflightSpec]:
    """One job checks everything that is still to run, so a mistake in the last stage is found before the first.

    Rows that other jobs' responses will make cannot be seen yet, so a stage on those has a second check of its own.
    Returns the checks that guard a pending job.
    """
    inputs = {artifact: job for artifact, job in plan.jobs.items() if job.spec.step in ("prepare", "fetch")}
    later = [artifact for artifact, job in inputs.items() if job.spec.parents]
    guarded = [
        job
        for artifact, job in plan.jobs.items()
        if artifact in pending and isinstance(job.spec, TrainSpec | TaskSpec | ScoreSpec)
    ]
    values = {"rebuild_before": time.time() if forced else 0}
    first = _preflight(plan, "preflight", [job.spec for job in guarded], later=later, **values)
    needs = {need: None for job in guarded for need in job.needs if need in inputs and need not in later}
    jobs = {artifact: job for artifact, job in inputs.items() if artifact not in later}
    jobs[first.id] = Job(first, list(needs), wanted=False)
    checks = [first] if guarded else []

    for artifact, job in plan.jobs.items():
        if isinstance(job.spec, TrainSpec) and set(later).intersection(job.needs):
            own = _preflight(plan, f"preflight_{job.spec.name}", [job.spec], **values)
            jobs[own.id] = Job(own, [need for need in job.needs if need in inputs], False, provisional=job.provisional)
            job.needs.append(own.id)
            checks += [own] * (artifact in pending)
        jobs[artifact] = job
    for job in guarded:
        job.needs.append(first.id)
    plan.jobs = jobs
    return checks
