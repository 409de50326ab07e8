"""Builds the plan: one job for each distinct result that a config asks for."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from fairl_steps import __version__
from fairl_steps.core.plan.graph import Plan
from fairl_steps.core.plan.sources import Sources
from fairl_steps.core.plan.tasks import TaskJobs
from fairl_steps.core.settings.config import Config
from fairl_steps.core.settings.document import Document
from fairl_steps.core.specs import Node, ReportSpec, Spec


def boxes(plan: Plan) -> dict[str, Node]:
    """The graph as it is drawn: without downloads and checks, and with one box for a whole sweep or task."""
    nodes: dict[str, Node] = {}
    for artifact, job in plan.jobs.items():
        if job.group:
            node = nodes.setdefault(job.group, Node(ids=[], needs=[]))
            node.ids.append(artifact)
            needs = {plan.jobs[parent].group for parent in job.spec.parents}
            needs |= {plan.job(model.name).group for model in job.spec.models() if model.name in plan.config.best}
            node.needs += sorted(filter(None, needs - {job.group, *node.needs}))
    return nodes


class Builder(TaskJobs):
    def build(self) -> Plan:
        config, plan, exported = self.config, self.plan, set(self.config.exported)
        for section, name in config.order():
            if section == "data":
                self.dataset(name)
            elif section in ("stages", "best"):
                (self.stage if section == "stages" else self.best)(name)
                if name in exported:
                    plan.links[f"models/{name}"] = merged = self.merge(name)
                    plan.jobs[merged].wanted = True
            else:
                self.task(section, name)
        for family, variants in self.document.sweeps.items():
            for prefix in ("", "merge_", *(f"{task}_" for task in (*config.inference, *config.evaluation))):
                ids = [artifact for variant in variants for artifact in plan.targets.get(prefix + variant, [])]
                if ids:
                    self.name(prefix + family, ids, "stages", family)
        self.report()
        return plan

    def report(self) -> None:
        plan = self.plan
        gates = {name: task.gate for name, task in self.config.evaluation.items() if task.gate}
        shown: dict[str, Any] = {
            "folder": str(plan.folder),
            "links": dict(plan.links),
            "notes": plan.notes,
            "gates": gates,
        }
        shown["graph"] = boxes(plan)
        ingredients = shown | {"order": list(plan.links), "fairl": __version__}
        parents = list(plan.links.values())
        report = self.add(ReportSpec, "report", ingredients, (), name="report", step="report", parents=parents, **shown)
        plan.links["report"] = report.id
        plan.jobs[report.id].on_submit_host = True
        if gates:
            values: dict[str, Any] = {"name": "gates", "step": "gate", "parents": [report.id]}
            plan.jobs[self.add(Spec, "gates", {"report": report.id}, (), **values).id].on_submit_host = True


def build_plan(
    config: Config,
    document: Document,
    site: Path | None = None,
    forced: Collection[str] = (),
    sources: Sources | None = None,
    chosen: Collection[str] = (),
) -> Plan:
    """`forced` holds the names that were given to `-R`, or `*` for all.

    A run plans again when it has `chosen` a name under `best`. It passes the same `sources` each time, so that a file
    which has been edited meanwhile changes nothing.
    """
    plan = Plan(config)
    sources = sources or Sources(plan.results)
    try:
        return Builder(plan, document, site, set(forced), sources, set(chosen)).build()
    finally:
        sources.save()
