"""Score a model on a task. Writes summary.json, and samples.jsonl with a line for each question."""

from collections.abc import Callable
from typing import Any

from fairl_steps.data.values import Row
from fairl_steps.evaluate import graded, multiple_choice
from fairl_steps.files import write_json, write_jsonl
from fairl_steps.models import hardware, serving
from fairl_steps.progress import say
from fairl_steps.settings.specs import TaskSpec

TASKS: dict[str, Callable[[TaskSpec, Any], tuple[Row, list[Row]]]] = {
    "mmlu": multiple_choice.evaluate,
    "multiple_choice": multiple_choice.evaluate,
    "exact_match": graded.evaluate,
    "gsm8k": graded.evaluate,
}


def run(spec: TaskSpec) -> dict[str, Any]:
    serving.begin()
    task: str = spec.settings.task  # type: ignore[union-attr]
    summary, samples = TASKS[task](spec, spec.settings)
    if hardware.rank() == 0:
        write_json(spec.output / "summary.json", {"task": task} | summary)
        write_jsonl(spec.output / "samples.jsonl", samples)
    say(f"accuracy {summary['accuracy']:.1%} on {summary['n']} questions")
    return serving.details(spec)
