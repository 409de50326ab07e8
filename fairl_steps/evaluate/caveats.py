"""What a reader has to know beside a score. These become the `warnings` of summary.json."""

from typing import Any

from fairl_steps.lib.data.values import Row
from fairl_steps.lib.generation.chat_completions import REFUSAL

# A share of the replies that is too large to pass over, however wide the interval is.
NOTABLE = 0.05


def _cut_off(summary: dict[str, Any], samples: list[Row]) -> list[str]:
    cut = [sample for sample in samples if sample.get("finish_reason") == "length"]
    # Those that were right all the same lost nothing by it.
    at_stake = sum(not sample.get("correct") for sample in cut) / max(1, len(samples))
    is_accuracy = summary["metric"] == "accuracy"
    if at_stake < NOTABLE and not (
        is_accuracy and at_stake and summary["accuracy"] + at_stake > summary["interval"][1]
    ):
        return []
    effect = f"which may cost up to {100 * at_stake:.1f} points" if is_accuracy else "and are scored unfinished"
    return [f"{len(cut):,} of {len(samples):,} replies were cut off, {effect}. Raise `max_new_tokens`."]


def caveats(summary: dict[str, Any], samples: list[Row]) -> list[str]:
    found = _cut_off(summary, samples)
    if refused := sum(sample.get("finish_reason") == REFUSAL for sample in samples):
        found.append(f"{refused:,} of {len(samples):,} prompts were refused, and are scored like any other reply.")
    if repeated := summary.get("repeated"):
        found.append(f"{repeated:,} rows repeat a question. Each of the {summary['n']:,} questions counts once.")
    if truncated := summary.get("truncated"):
        found.append(f"{truncated:,} prompts were longer than the model can read, and lost their beginning.")
    return found
