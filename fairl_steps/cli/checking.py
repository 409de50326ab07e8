"""The commands that look at a config before it runs: `check` and `show`."""

import sys

import click

from fairl_steps.api import checking
from fairl_steps.api.experiment import Experiment
from fairl_steps.cli.options import examples, takes_experiment
from fairl_steps.core.progress import counted, printable


@click.command(epilog=examples("check my.yaml"))
@takes_experiment
def check(experiment: Experiment) -> None:
    """Find mistakes, and say what each stage would do, without training."""
    warnings = 0
    for job in experiment.checked_jobs():
        print(f"{job.job}: {job.summary}", *(f"  warning: {line}" for line in job.warnings), sep="\n", flush=True)
        warnings += len(job.warnings)
    print(f"\nNo errors, and {counted(warnings, 'warning') if warnings else 'no warnings'}.")


@click.command(epilog=examples("show sft my.yaml"))
@click.argument("stage")
@takes_experiment
@click.option("-n", "--rows", default=3, show_default=True, help="How many.")
def show(experiment: Experiment, stage: str, rows: int) -> None:
    """Print a stage's rows as the model sees them, with the trained tokens marked."""
    marked = "\033[32m⟦{}⟧\033[0m" if sys.stdout.isatty() else "⟦{}⟧"
    with experiment.planned(pin=True) as plan:
        spec = checking.stage_spec(plan, stage)
        sequences = list(checking.shown_rows(plan, spec, max(0, rows)))
    if spec.settings.reply_tokens:
        print("The model goes on from these prompts.")
    elif spec.settings.makes == "reward":
        print("The score is read at the ⟦marked⟧ token.")
    else:
        print("Trained tokens are ⟦marked⟧.")
    for sequence in sequences:
        print(f"\n--- {sequence.title}: {sequence.tokens} tokens, {sequence.trained_tokens} marked ---")
        print(
            "".join(marked.format(printable(text)) if trained else printable(text) for text, trained in sequence.pieces)
        )
