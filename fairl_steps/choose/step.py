"""Pick the best stage of those that pass the gates. Writes choice.json: {"id": ..., "by": ..., "values": ...}."""

import math
from typing import Any

from fairl_steps.choose.jobs import ChoiceSpec
from fairl_steps.core.errors import UserError
from fairl_steps.core.files import read_json, write_json
from fairl_steps.core.progress import say, warn
from fairl_steps.core.store.artifacts import Store, final_validation


def _score(spec: ChoiceSpec, evaluation: str) -> tuple[float, int]:
    """With +1 if more of it is better."""
    summary = read_json(spec.store / evaluation / "summary.json")
    return summary[summary["metric"]], 1 if summary["higher_is_better"] else -1


def _failed_gate(spec: ChoiceSpec, artifact: str) -> str | None:
    for gate, results in zip(spec.settings.gate, spec.gated, strict=True):
        own, rival = results[artifact]
        score, sign = _score(spec, own)
        if gate.threshold is not None and sign * (score - gate.threshold) < -1e-12:
            return f"it scores {score:.4g} on {gate.evaluation}, and the threshold is {gate.threshold:g}"
        if rival and (drop := sign * (_score(spec, rival)[0] - score)) > (gate.max_drop or 0) + 1e-12:
            return f"it is {drop:.4g} worse than its {gate.against} on {gate.evaluation}"
    return None


def run(spec: ChoiceSpec) -> dict[str, Any]:
    by, values, goal = str(spec.settings.by), {}, spec.settings.goal
    # Sorted, so that a tie does not depend on the order in which the stages are written.
    for artifact, name in sorted(spec.candidates.items()):
        if spec.scores:
            values[artifact], sign = _score(spec, spec.scores[artifact])
            goal = "max" if sign > 0 else "min"
            continue
        measured = final_validation(*Store(spec.store).open(artifact))
        values[artifact] = value = measured.get(spec.logged_as.get(artifact, by), math.nan)
        if not math.isfinite(value):
            raise UserError(
                f"{spec.where}: {name} has no {by} to be compared by. Were all its validation rows dropped?"
            )
    failed = {artifact: why for artifact in values if (why := _failed_gate(spec, artifact))}
    reasons = sorted(f"{spec.candidates[artifact]} is out: {why}" for artifact, why in failed.items())
    if not (passed := [artifact for artifact in values if artifact not in failed]):
        raise UserError(f"{spec.where}: no stage passes the gate. {'. '.join(reasons)}.")
    for reason in reasons:
        say(reason)
    winner = (min if goal == "min" else max)(passed, key=values.__getitem__)
    write_json(
        spec.output / "choice.json", {"id": winner, "by": by, "values": values} | ({"failed": failed} if failed else {})
    )
    say(f"chose {spec.candidates[winner]}, whose {by} is {values[winner]:.4g}")
    rows = "questions" if spec.scores else "validation rows"
    if tied := [spec.candidates[one] for one in passed if one != winner and values[one] == values[winner]]:
        warn(f"it ties with {', '.join(tied)}. More {rows} would tell them apart.")
    return {}
