"""Adds jobs to a plan: fingerprints them, names them, and makes one of those that would give the same result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from fairl_steps.core.errors import UserError
from fairl_steps.core.plan.fingerprint import VERSIONS, fingerprint
from fairl_steps.core.plan.graph import Job, Plan
from fairl_steps.core.settings.document import Document
from fairl_steps.core.specs import EndpointRef, ModelRef, Spec

S = TypeVar("S", bound=Spec)


def identity(model: ModelRef | EndpointRef) -> Any:
    """What stands for a model in a fingerprint."""
    if isinstance(model, EndpointRef):
        return [model.settings, model.settings.address]
    if model.snapshot:
        return [model.stage, model.snapshot]
    return model.stage or [model.root.content, model.root.dtype, model.root.template]


class Assembly:
    def __init__(self, plan: Plan, document: Document, site: Path | None, forced: set[str]) -> None:
        self.plan, self.config, self.document, self.site, self.forced = plan, plan.config, document, site, forced
        self.downloads: dict[Path, str] = {}
        # The jobs that are forced, and all that follow them.
        self.rebuilt: set[str] = set()

    @contextmanager
    def at(self, *key: str | int) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.document.locate(*key)}: {error}") from None

    def name(self, name: str, ids: list[str], *key: str) -> None:
        if self.plan.targets.setdefault(name, ids) != ids:
            fix = "Rename one of the things that make that name."
            raise UserError(f"{self.document.locate(*key)}: two jobs would be called '{name}'. {fix}")

    def add(
        self,
        cls: type[S],
        kind: str,
        ingredients: dict[str, Any],
        key: tuple[str, ...],
        group: str | None = None,
        **values: Any,
    ) -> S:
        """Add a job, unless one with the same fingerprint is there: then its name is an alias for that one."""
        plan, forced = self.plan, bool({values["name"], group, "*"} & self.forced)
        version = newest = VERSIONS.get(kind, 1)
        artifact = fingerprint(kind, version, ingredients)
        if newest > 1 and not (self.config.rebuild_outdated or forced):
            older = ((number, fingerprint(kind, number, ingredients)) for number in range(newest, 0, -1))
            version, artifact = next((pair for pair in older if plan.store.manifest(pair[1])), (version, artifact))
        values = {"store": plan.store.root, "scratch": plan.scratch, "site": self.site} | values
        spec = cls(id=artifact, version=version, where=self.document.locate(*key), **values)

        models = spec.models()
        made = [artifact for model in models for artifact in (model.stage, model.merged) if artifact]
        spec.parents = list(dict.fromkeys(spec.parents + made))
        downloads = {self.downloads[model.root.folder] for model in models if model.root.folder in self.downloads}
        parents = [plan.jobs[parent] for parent in spec.parents]
        # Once it is chosen, a job's parent is the best stage itself, and no longer the choice.
        undecided = any(plan.jobs[model.stage].spec.step == "choose" for model in models if model.stage)
        job = Job(spec, spec.parents + sorted(downloads), kind not in ("fetch", "merge"), group=group)
        job.outdated, job.provisional = version < newest, undecided or any(parent.provisional for parent in parents)
        plan.jobs.setdefault(artifact, job)
        if forced or self.rebuilt.intersection(spec.parents):
            self.rebuilt.add(artifact)
        self.name(spec.name, [artifact], *key)
        return spec
