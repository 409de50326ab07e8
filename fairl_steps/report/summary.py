"""The table that a run ends with."""

from pathlib import Path

from fairl_steps.files import read_json


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def overlap_warning(task: str, folder: Path) -> str | None:
    report = read_json(folder / "report.json")
    if not report["overlapping"]:
        return None
    counts = f"{report['overlapping']} of {task}'s {report['questions']} questions"
    return f"{counts} stand in the training data, the first at {report['examples'][0]['found_at']}."


def summarize(folder: Path, links: list[str]) -> str:
    """Each model's scores, and where the models and responses are, for the `links` that exist under `folder`."""
    present = [link.split("/") for link in links if (folder / link).exists()]
    scores: dict[str, dict[str, str]] = {}
    headings: dict[str, str] = {}
    for _, task, model in (parts for parts in present if parts[0] == "evaluation"):
        summary = read_json(folder / "evaluation" / task / model / "summary.json")
        low, high = summary["interval"]
        headings[task] = f"{task} (n={summary['n']})"
        scores.setdefault(model, {})[task] = f"{summary['accuracy']:6.1%} [{low * 100:.1f}, {high * 100:.1f}]"
    blocks = []
    if scores:
        rows = [[model, *(row.get(task, "-") for task in headings)] for model, row in scores.items()]
        blocks.append("Accuracy, with 95% intervals:\n" + table([["model", *headings.values()], *rows]))
    for _, task in (parts for parts in present if parts[0] == "overlap"):
        if warning := overlap_warning(task, folder / "overlap" / task):
            blocks.append(f"Warning: {warning}")
    places = [["Model:", str(folder.joinpath(*parts))] for parts in present if parts[0] == "models"]
    places += [["Responses:", str(folder.joinpath(*p, "responses.jsonl"))] for p in present if p[0] == "inference"]
    blocks.append(table(places or [["Results:", str(folder)]]))
    return "\n" + "\n\n".join(blocks) + "\n"
