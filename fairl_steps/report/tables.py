"""The report's tables other than scores and comparisons, as rows that both the page and the CSV files show."""

from typing import Any

from fairl_steps.core.files import read_json
from fairl_steps.core.store.artifacts import Manifest, final_validation
from fairl_steps.lib.scores.findings import Findings, Result
from fairl_steps.report.jobs import ReportSpec

Rows = list[dict[str, Any]]


def linked(spec: ReportSpec, section: str) -> dict[str, str]:
    """The artifacts under one folder of the experiment, by the rest of their path."""
    return {link.partition("/")[2]: made for link, made in spec.links.items() if link.startswith(f"{section}/")}


def sweeps(spec: ReportSpec, manifests: dict[str, Manifest], findings: Findings) -> Rows:
    rows = []
    for name, artifact in linked(spec, "stages").items():
        if family := spec.notes[name].sweep:
            measured = final_validation(spec.store / artifact, manifests[artifact])
            rows.append(
                {"sweep": family, "variant": name, "values": spec.notes[name].values}
                | {metric: measured[metric] for metric in measured if metric != "step"}
                | {
                    f"score/{task}": results[name].value
                    for task, results in findings.results.items()
                    if name in results
                }
            )
    return rows


def subjects(findings: Findings) -> Rows:
    return [
        {"task": task, "model": model, "subject": subject, "n": scored["n"], "accuracy": scored["accuracy"]}
        for task, results in findings.results.items()
        for model, result in results.items()
        for subject, scored in result.summary.get("subjects", {}).items()
    ]


def snapshots(spec: ReportSpec, manifests: dict[str, Manifest], findings: Findings) -> Rows:
    """Each stage's scores over its steps: from its parent's, through its snapshots', to its own."""
    points: dict[tuple[str, str, int], Result] = {}
    for task, results in findings.snapshots.items():
        for name, result in results.items():
            stage, number = spec.notes[name].snapshot_of or ("", 0)
            manifest, finished = manifests[spec.links[f"stages/{stage}"]], findings.results[task]
            along = {
                0: finished.get(findings.proper(str(spec.notes[stage].parent))),
                manifest["steps"]: finished[stage],
            }
            along |= dict.fromkeys(manifest["snapshots"][number - 1 : number], result)
            points |= {(task, stage, step): point for step, point in along.items() if point}
    return [
        {"task": task, "stage": stage, "step": step, "metric": point.summary["metric"], "score": point.value}
        | {"interval": point.summary["interval"]}
        for (task, stage, step), point in sorted(points.items(), key=lambda item: item[0])
    ]


def dropped(spec: ReportSpec) -> Rows:
    """A row for each reason. Stages that lose the same rows, as a sweep's variants do, are listed once."""
    files = {f"data {name}": spec.store / made / "report.json" for name, made in linked(spec, "data").items()}
    reports = [(place, read_json(file)) for place, file in files.items()]
    for name, artifact in linked(spec, "stages").items():
        reports.append((f"stage {spec.notes[name].sweep or name}", read_json(spec.store / artifact / "rows.json")))
    rows = [
        {"where": place, "read": report["rows_read"], "kept": report["rows_kept"], "dropped": count, "reason": reason}
        | {"first": report["first_dropped"].get(reason, "")}
        for place, report in reports
        for reason, count in (report["dropped"] or {"": 0}).items()
    ]
    return list({tuple(row.values()): row for row in rows}.values())


def lineage(spec: ReportSpec, manifests: dict[str, Manifest], findings: Findings) -> Rows:
    rows = []
    for name, artifact in linked(spec, "stages").items():
        manifest = manifests[artifact]
        root, settings = manifest["model"], manifest["settings"]
        data = {
            source["path"]: source["revision"] or [*source["files"].values(), *source["artifacts"].values()]
            for source in manifest["data"].values()
        }
        rows.append(
            {"model": name, "method": settings["method"], "from": findings.proper(str(spec.notes[name].parent))}
            | {"pretrained": root["path"], "revision": root["revision"] or root["content"], "data": data}
            | {key: manifest[key] for key in ("steps", "duration", "date", "precision", "hardware", "packages", "seed")}
            | {"fingerprint": artifact, "weights": manifest["output_hash"], "settings": settings}
        )
    return rows
