"""The table that a run ends with."""

from pathlib import Path

from fairl_steps.core.files import read_json
from fairl_steps.lib.scores.wording import Finding, difference, interval, score, table
from fairl_steps.overlap.jobs import overlap_warning

# Each summary.json, by its task and model.
Summaries = dict[tuple[str, str], Finding]


def score_warnings(summaries: Summaries) -> list[str]:
    """A warning that several models share is given once."""
    models: dict[tuple[str, str], list[str]] = {}
    for (task, model), summary in summaries.items():
        for warning in summary.get("warnings", []):
            models.setdefault((task, warning), []).append(model)
    return [f"{task} ({', '.join(names)}): {warning}" for (task, warning), names in models.items()]


def _scores(summaries: Summaries) -> str:
    cells: dict[str, dict[str, str]] = {}
    headings: dict[str, str] = {}
    for (task, model), summary in summaries.items():
        metric = summary["metric"]
        headings[task] = f"{task} ({'' if metric == 'accuracy' else f'{metric}, '}n={summary['n']})"
        cells.setdefault(model, {})[task] = (
            f"{score(summary[metric], metric):>6} {interval(summary['interval'], metric)}"
        )
    rows = [[model, *(row.get(task, "-") for task in headings)] for model, row in cells.items()]
    return "Scores, with 95% intervals:\n" + table([["model", *headings.values()], *rows])


def _differences(comparisons: list[Finding]) -> str:
    """The report has them all. Here a model is set against its parent, or else against base."""
    shown: dict[tuple[str, str], Finding] = {}
    for found in comparisons:
        if found["roles"] != ["runner-up"]:
            shown.setdefault((found["task"], found["model"]), found)
    rows = [[c["task"], f"{c['model']} against {c['against']}", difference(c), c["verdict"]] for c in shown.values()]
    return (
        "Differences on the same questions, judged with a correction for their number:\n" + table(rows) if rows else ""
    )


def summarize(folder: Path, links: list[str]) -> str:
    """Each model's scores, and where the models and responses are, for the `links` that exist under `folder`."""
    present = [link.split("/") for link in links if (folder / link).exists()]
    evaluations = [parts for parts in present if parts[0] == "evaluation" and "_snapshot-" not in parts[2]]
    summaries = {
        (task, model): read_json(folder / "evaluation" / task / model / "summary.json")
        for _, task, model in evaluations
    }
    blocks = [_scores(summaries)] if evaluations else []
    if ["report"] in present:
        findings = read_json(folder / "report" / "findings.json")
        blocks.append(_differences(findings["comparisons"]))
        blocks.append("\n".join(f"{name} is {stage}." for name, stage in findings["best"].items()))
    blocks.append("\n".join(f"Warning: {line}" for line in score_warnings(summaries)))
    for _, task in (parts for parts in present if parts[0] == "overlap"):
        if warning := overlap_warning(task, folder / "overlap" / task):
            blocks.append(f"Warning: {warning}")
    places = [["Model:", str(folder.joinpath(*parts))] for parts in present if parts[0] == "models"]
    places += [["Responses:", str(folder.joinpath(*p, "responses.jsonl"))] for p in present if p[0] == "inference"]
    if ["report"] in present:
        places.append(["Report:", str(folder / "report.html")])
    blocks.append(table(places or [["Results:", str(folder)]]))
    return "\n" + "\n\n".join(filter(None, blocks)) + "\n"
