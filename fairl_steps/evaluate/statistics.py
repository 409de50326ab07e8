"""What a task gives back, and scores with their 95% intervals."""

import math
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import Any

Z = NormalDist().inv_cdf(0.975)


@dataclass
class Scored:
    # With `n`, `interval` and `accuracy`; or with another figure, which `metric` names.
    summary: dict[str, Any]
    samples: list[dict[str, Any]]
    # One for each question, with the summary's figure as their mean; or None where it is no mean.
    scores: list[float] | None
    # Two models' scores can be paired only if this is the same.
    basis: str | None = None
    # Each question's own score, where `scores` holds its part in the mean instead. Such a task has no answers to show.
    own_scores: list[float] | None = None


def mean(metric: str, scores: list[float]) -> dict[str, Any]:
    """With Student's interval, which one question cannot give."""
    from scipy.stats import t

    n, centre = len(scores), fmean(scores)
    half = float(t.ppf(0.975, n - 1)) * stdev(scores) / math.sqrt(n) if n > 1 else None
    return {
        "metric": metric,
        "n": n,
        metric: centre,
        "interval": None if half is None else [centre - half, centre + half],
    }


def accuracy(scores: list[float]) -> dict[str, Any]:
    """`scores` has one entry for each question: 0 or 1, or the share of its samples that are right.

    The interval is Wilson's, over questions. Samples of one question are not independent, so they do not narrow it.
    """
    n, share = len(scores), fmean(scores)
    centre = (share + Z * Z / (2 * n)) / (1 + Z * Z / n)
    half = Z * math.sqrt(share * (1 - share) / n + Z * Z / (4 * n * n)) / (1 + Z * Z / n)
    return {
        "n": n,
        "accuracy": share,
        "interval": [max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))],
    }
