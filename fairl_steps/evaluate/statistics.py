"""Accuracy with its 95% interval."""

import math
from statistics import NormalDist, fmean
from typing import Any

Z = NormalDist().inv_cdf(0.975)


def accuracy(scores: list[float]) -> dict[str, Any]:
    """`scores` has one entry for each question: 0 or 1, or the share of its samples that are right.

    The interval is Wilson's, over questions. Samples of one question are not independent, so they do not narrow it.
    """
    n, mean = len(scores), fmean(scores)
    centre = (mean + Z * Z / (2 * n)) / (1 + Z * Z / n)
    half = Z * math.sqrt(mean * (1 - mean) / n + Z * Z / (4 * n * n)) / (1 + Z * Z / n)
    return {
        "n": n,
        "accuracy": mean,
        "interval": [max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))],
    }
