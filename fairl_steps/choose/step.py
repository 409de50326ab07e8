"""Pick the stage whose published weights validated best. Writes choice.json: {"id": ..., "by": ..., "values": ...}."""

import math
from typing import Any

from fairl_steps.choose.jobs import ChoiceSpec
from fairl_steps.core.errors import UserError
from fairl_steps.core.files import write_json
from fairl_steps.core.progress import say, warn
from fairl_steps.core.store.artifacts import Store, final_validation


def run(spec: ChoiceSpec) -> dict[str, Any]:
    by, values = str(spec.settings.by), {}
    # Sorted, so that a tie does not depend on the order in which the stages are written.
    for artifact, name in sorted(spec.candidates.items()):
        measured = final_validation(*Store(spec.store).open(artifact))
        values[artifact] = value = measured.get(spec.logged_as.get(artifact, by), math.nan)
        if not math.isfinite(value):
            raise UserError(
                f"{spec.where}: {name} has no {by} to be compared by. Were all its validation rows dropped?"
            )
    winner = (min if spec.settings.goal == "min" else max)(values, key=values.__getitem__)
    write_json(spec.output / "choice.json", {"id": winner, "by": by, "values": values})
    say(f"chose {spec.candidates[winner]}, whose {by} is {values[winner]:.4g}")
    if tied := [
        name for artifact, name in spec.candidates.items() if artifact != winner and values[artifact] == values[winner]
    ]:
        warn(f"it ties with {', '.join(tied)}. More validation rows would tell them apart.")
    return {}
