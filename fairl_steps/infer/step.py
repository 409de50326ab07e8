"""Answer a dataset's prompts. Writes each row's columns and its `response`, in input order, as JSONL and CSV."""

from typing import Any

from fairl_steps.data.spreadsheet import write_csv
from fairl_steps.data.stored import input_columns
from fairl_steps.files import write_jsonl
from fairl_steps.models import hardware, serving
from fairl_steps.models.responding import respond
from fairl_steps.settings.specs import TaskSpec
from fairl_steps.settings.tasks import Inference


def run(spec: TaskSpec) -> dict[str, Any]:
    assert isinstance(spec.settings, Inference)
    serving.begin()
    responses = [
        {f"input_{name}" if name in sample else name: value for name, value in input_columns(row).items()} | sample
        for row, samples in respond(spec, spec.settings)
        for sample in samples
    ]
    if hardware.rank() == 0:
        write_jsonl(spec.output / "responses.jsonl", responses)
        write_csv(spec.output / "responses.csv", responses)
    return serving.details(spec)
