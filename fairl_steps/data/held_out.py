"""The tokens that held-out loss is measured on."""

from typing import Any

from fairl_steps.data.chat import Chat, Sequence
from fairl_steps.data.examples import Encoding, demonstration
from fairl_steps.data.stored import ORIGIN, task_rows
from fairl_steps.data.values import Dropped, Row, Tally, describe
from fairl_steps.errors import UserError
from fairl_steps.settings.specs import TaskSpec
from fairl_steps.settings.tasks import Loss


def held_out_sequences(
    spec: TaskSpec, settings: Loss, chat: Chat
) -> tuple[list[Row], list[list[Sequence]], dict[str, Any]]:
    """The rows that SFT could train on, the sequences of each, and a report of what became of the others."""
    rows, groups, tally = [], [], Tally()
    chat.notes = tally.notes
    for row in task_rows(spec.store, spec.data, settings):
        tally.rows_read += 1
        try:
            examples = demonstration(row, spec.data.settings, chat, Encoding(settings.max_length, "truncate"))
        except Dropped as reason:
            tally.drop(str(reason), row[ORIGIN])
        except UserError as error:
            raise UserError(f"data.{spec.data.name} ({row[ORIGIN]}): {error}") from None
        else:
            rows.append(row)
            groups.append([sequence for example in examples for sequence in example.sequences])
    if not rows:
        raise UserError(f"no row of data.{spec.data.name} has a reply to score: {describe(tally.report())}")
    return rows, groups, tally.report()
