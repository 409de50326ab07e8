"""What state each job is in and, for one that is out of date, what has changed."""

from collections.abc import Iterator
from typing import Any

from fairl_steps.core.errors import brief
from fairl_steps.core.files import read_json_or
from fairl_steps.core.plan.fingerprint import tracked
from fairl_steps.core.plan.graph import Job, Plan
from fairl_steps.core.plan.pending import schedule
from fairl_steps.core.progress import MARK, duration, quiet
from fairl_steps.core.specs import SPECS, ModelRef, Spec
from fairl_steps.core.store.artifacts import Manifest, Store
from fairl_steps.core.store.locks import is_held
from fairl_steps.core.store.records import is_live, last_made

# These enter a fingerprint only under some settings.
SOMETIMES = ("micro_batch_size", "eval_steps", "critic")


def _differences(key: str, old: Any, new: Any, old_decisive: Any, new_decisive: Any) -> Iterator[str]:
    """`old` and `new` are whole settings. The others are those as they enter a fingerprint."""
    if old_decisive == new_decisive:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        decisive = old_decisive or {}, new_decisive or {}
        for name in decisive[0] | decisive[1]:
            yield from _differences(f"{key}.{name}", *(side.get(name) for side in (old, new, *decisive)))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and old_decisive and new_decisive:
        for number, sides in enumerate(zip(old, new, old_decisive, new_decisive, strict=True)):
            yield from _differences(f"{key}.{number}", *sides)
    else:
        yield f"{key.lstrip('.')} was {brief(old, 40)} and is {brief(new, 40)}"


def _files(spec: Spec) -> dict[str, str]:
    return spec.files | (spec.source.files if hasattr(spec, "source") else {})


def _model_changes(old: ModelRef, new: ModelRef) -> Iterator[str]:
    if old.root.content != new.root.content:
        renamed = f"the model was {old.root.path} and is {new.root.path}"
        yield renamed if old.root.path != new.root.path else f"the model {new.root.path} has changed"
    if old.root.template != new.root.template:
        yield "the chat template has changed"
    if old.root.dtype != new.root.dtype:
        yield f"the model's dtype was {old.root.dtype} and is {new.root.dtype}"


def changes(plan: Plan, new: Any, manifest: Manifest) -> list[str]:
    """Why a job's result would not be the one that `manifest` describes."""
    if manifest["step"] != new.step:
        return ["its name stood for another kind of job"]
    old: Any = SPECS[new.step].model_validate(manifest["spec"] | {"store": new.store, "scratch": new.scratch})
    found: list[str] = []
    for name in ("settings", "rewards"):
        sides = [getattr(spec, name, None) for spec in (old, new)]
        found += _differences(
            "", *(spec.model_dump(mode="json").get(name) for spec in (old, new)), *map(tracked, sides)
        )
    before, now = _files(old), _files(new)
    for path in (path for path in now if now[path] not in before.values()):
        found.append(f"{path} has changed" if path in before else f"{path} is new")
    found += [f"{path} is gone" for path in before if path not in now and before[path] not in now.values()]
    if hasattr(new, "source") and old.source.revision != new.source.revision:
        found.append(f"{new.source.path} is pinned to another commit")
    for pair in zip(old.models(), new.models(), strict=False):
        found += _model_changes(*pair) if pair[1].stage is None else []
    if getattr(old, "seed", None) != getattr(new, "seed", None):
        found.append(f"seed was {old.seed} and is {new.seed}")
    parents = [plan.jobs[parent] for parent in new.parents if parent not in old.parents]
    # A merge only passes its stage's change on.
    if names := [job.spec.name for job in parents if job.spec.step != "merge"]:
        found.append(f"{', '.join(names[:3])}{' and others' * (len(names) > 3)} changed")
    if old.version != new.version:
        found.append("a fix to fairl changes it")
    if not found and hasattr(new, "settings"):
        sides = [spec.settings.model_dump(mode="json", include=set(SOMETIMES)) for spec in (old, new)]
        found += _differences("", *sides, *sides)
    return found or ["a parent has been rebuilt" if old.id == new.id else "what it is made from has changed"]


def _last_line(plan: Plan, job: Job) -> str:
    try:
        with plan.log(job).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - 20_000))
            lines = log.read().decode(errors="replace").splitlines()
    except FileNotFoundError:
        return ""
    return next((line.partition("] ")[2] for line in reversed(lines) if line.startswith(MARK)), "")


def states(plan: Plan) -> dict[str, tuple[str, str]]:
    """By id: done, running, failed, out of date, waiting, to do or not needed; and a note."""
    with quiet():
        pending = schedule(plan, set())
    needed, made, live = plan.needed(pending), last_made(plan), is_live(plan.folder)

    def state(job: Job) -> tuple[str, str]:
        spec, store = job.spec, Store(job.spec.store)
        if is_held(store.lock_file(spec.id)):
            return "running", _last_line(plan, job)
        if spec.id not in pending:
            note = "; a fix to fairl would change it" if job.outdated else ""
            return "done", duration((store.manifest(spec.id) or {}).get("duration", 0)) + note
        if spec.id not in needed:
            return "not needed", ""
        progress = read_json_or(spec.progress_file, None)
        saved = f"goes on from step {progress['step']}" if isinstance(progress, dict) else ""
        failure = read_json_or(spec.failure_file, None)
        if failure and failure["cause"] not in ("interrupted", "time"):
            return "failed", "; ".join(filter(None, [failure["message"].splitlines()[0], saved]))
        if earlier := store.manifest(made.get(spec.name, spec.id)):
            reasons = ["a best is to be chosen again"] if job.provisional else changes(plan, spec, earlier)
            return "waiting" if live else "out of date", "; ".join(filter(None, [*reasons, saved]))
        return "waiting" if live else "to do", saved

    return {artifact: state(job) for artifact, job in plan.jobs.items()}
