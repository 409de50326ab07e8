"""Scores and differences in words, the same in the terminal, in the report and in a gate's message."""

from typing import Any

Finding = dict[str, Any]


def score(value: float, metric: str) -> str:
    return f"{value:.1%}" if metric == "accuracy" else f"{value:.3f}"


def interval(bounds: list[float] | None, metric: str, signed: bool = False) -> str:
    form = ("+" if signed else "") + (".1f" if metric == "accuracy" else ".3f")
    scale = 100 if metric == "accuracy" else 1
    return f"[{bounds[0] * scale:{form}}, {bounds[1] * scale:{form}}]" if bounds else ""


def amount(value: float, metric: str, signed: bool = False) -> str:
    sign = "+" if signed else ""
    return f"{value * 100:{sign}.1f} points" if metric == "accuracy" else f"{value:{sign}.3f}"


def difference(comparison: Finding) -> str:
    """Such as `+12.0 points [+4.1, +19.5]`."""
    if "difference" not in comparison:
        return ""
    metric = comparison["metric"]
    return f"{amount(comparison['difference'], metric, True)} {interval(comparison['interval'], metric, True)}".strip()


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def with_interval_columns(row: Finding) -> Finding:
    """With its `interval` as the two columns `low` and `high`."""
    flat: Finding = {}
    for name, value in row.items():
        flat |= dict(zip(("low", "high"), value or (None, None), strict=True)) if name == "interval" else {name: value}
    return flat
