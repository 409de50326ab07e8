"""The command line of every step: `python -m fairl_steps.<step> <job spec>`.

Another package's step has no such module, and runs as `python -m fairl_steps.core.runtime <job spec>`.
"""

import argparse
import json
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from fairl_steps.core.errors import Failure, UserError
from fairl_steps.core.files import write_json
from fairl_steps.core.runtime.launch import run_workers
from fairl_steps.core.runtime.supervisor import supervise
from fairl_steps.core.runtime.worker import diagnose, work
from fairl_steps.core.specs import Spec
from fairl_steps.core.step import step_called


def read_spec(path: Path) -> Spec:
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
        return step_called(values["step"]).spec.model_validate(values)
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not a job spec. A run writes them to results/<name>/specs.") from None


def outcome_file(receipt: Path) -> Path:
    """Where a job that fails tells the workflow why."""
    return receipt.with_name(f"{receipt.name}.failure")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run one job, unless the store already has its result.")
    parser.add_argument("spec", type=Path, help="a file from results/<name>/specs")
    parser.add_argument("--receipt", type=Path, help="a file to write when the result is in the store")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    try:
        spec = read_spec(arguments.spec)
    except UserError as error:
        sys.exit(f"error: {error}")
    if arguments.worker:
        work(spec)
        return
    try:
        supervise(spec, partial(run_workers, spec, arguments.spec))
    except KeyboardInterrupt:
        sys.exit(130)
    except (Failure, OSError) as error:
        cause, message = diagnose(error, spec)
        if arguments.receipt:
            with suppress(OSError):
                write_json(outcome_file(arguments.receipt), {"cause": cause, "message": message})
        sys.exit(f"error: {message}")
    if arguments.receipt:
        write_json(arguments.receipt, spec.id)
