"""Decides which of a plan's jobs have to run, and puts the pre-flight job before those that need a GPU."""

import time

from fairl_steps.errors import UserError
from fairl_steps.files import hash_value
from fairl_steps.jobs.store import Store
from fairl_steps.jobs.supervisor import reusable
from fairl_steps.plan.build import Job, Plan
from fairl_steps.plan.fingerprint import VERSIONS, fingerprint
from fairl_steps.progress import say
from fairl_steps.settings.specs import FetchSpec, PreflightSpec, TaskSpec, TrainSpec


def schedule(plan: Plan, forced: set[str]) -> set[str]:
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
    preflight = add_preflight(plan, pending, "preflight" in forced)
    if (preflight.stages or preflight.tasks) and not reusable(preflight, Store(preflight.store)):
        pending.add(preflight.id)
    return pending


def add_preflight(plan: Plan, pending: set[str], forced: bool) -> PreflightSpec:
    """One job checks everything that is still to run, so a mistake in the last stage is found before the first."""
    guarded = [job for job in plan.jobs.values() if job.spec.wants_gpu and job.spec.id in pending]
    specs = [job.spec for job in guarded]
    checked = [spec.model_dump(mode="json", include={"id", "settings"}) for spec in specs]
    spec = PreflightSpec(
        name="preflight",
        step="preflight",
        id=fingerprint("preflight", VERSIONS["preflight"], {"jobs": hash_value(checked)}),
        version=VERSIONS["preflight"],
        where="preflight",
        store=plan.scratch / "checks",
        scratch=plan.scratch,
        site=specs[0].site if specs else None,
        rebuild_before=time.time() if forced else 0,
        stages=[spec for spec in specs if isinstance(spec, TrainSpec)],
        tasks=[spec for spec in specs if isinstance(spec, TaskSpec)],
    )
    needs = {need: None for job in guarded for need in job.needs if plan.jobs[need].spec.step in ("prepare", "fetch")}
    ahead = {artifact: job for artifact, job in plan.jobs.items() if job.spec.step in ("prepare", "fetch")}
    plan.jobs = ahead | {spec.id: Job(spec, list(needs), wanted=False)} | plan.jobs
    plan.targets["preflight"] = [spec.id]
    for job in guarded:
        job.needs.append(spec.id)
    return spec
