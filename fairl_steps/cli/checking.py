"""The commands that look at a config before it runs: `check` and `show`."""

import pkgutil
import sys
from argparse import Namespace
from itertools import groupby, islice
from typing import Any

from fairl_steps.cli.options import plan_of, printable
from fairl_steps.core.errors import UserError, suggest
from fairl_steps.core.files import read_json
from fairl_steps.core.plan.graph import Job, Plan
from fairl_steps.core.plan.pending import add_preflights
from fairl_steps.core.progress import quiet
from fairl_steps.core.runtime.supervisor import run_here
from fairl_steps.core.settings.methods import Rl
from fairl_steps.core.specs import TrainSpec
from fairl_steps.lib.data.values import describe
from fairl_steps.report.summary import overlap_warning


def _can_run(plan: Plan, job: Job) -> bool:
    return all(map(plan.store.manifest, job.spec.parents))


def check(arguments: Namespace) -> None:
    """Go through the whole pipeline without training, and report what each stage would do."""
    plan = plan_of(arguments)
    for job in plan.jobs.values():
        if job.spec.step in ("fetch", "prepare") and _can_run(plan, job):
            with quiet():
                run_here(job.spec)
            if job.spec.step == "prepare":
                report = read_json(plan.store.root / job.spec.id / "report.json")
                print(f"{job.spec.name}: {report['shape']}; {describe(report)}", flush=True)
    reports: dict[str, Any] = {}
    for preflight in add_preflights(plan, set(plan.jobs), forced=True):
        needs = plan.jobs[preflight.id].needs
        if all(plan.jobs[need].spec.step == "fetch" or plan.store.manifest(need) for need in needs):
            with quiet():
                run_here(preflight)
            reports |= read_json(preflight.store / preflight.id / "checks.json")
    for name, report in reports.items():
        print(f"{name}: {report['summary']}", *(f"  warning: {line}" for line in report["warnings"]), sep="\n")
    warnings = sum(len(report["warnings"]) for report in reports.values())
    for link, artifact in plan.links.items():
        if link.startswith("overlap/") and _can_run(plan, plan.jobs[artifact]):
            with quiet():
                run_here(plan.jobs[artifact].spec)
            finding = overlap_warning(link.removeprefix("overlap/"), plan.store.root / artifact)
            print(f"{link.replace('/', '_')}: {f'warning: {finding}' if finding else 'none'}")
            warnings += bool(finding)
    print(f"\nNo errors, and {warnings or 'no'} warning{'s' * (warnings != 1)}.")


def show(arguments: Namespace) -> None:
    """Print a stage's rows as the model sees them, with the trained tokens marked."""
    plan = plan_of(arguments)
    stages = [name for name, ids in plan.targets.items() if plan.jobs[ids[0]].spec.step == "train"]
    if arguments.stage not in stages:
        raise UserError(f"no stage is called '{arguments.stage}'. {suggest(arguments.stage, stages)}")
    from fairl_steps.lib.models.loading import load_chat
    from fairl_steps.train.stage_data import load_stage_data

    spec = plan.job(arguments.stage).spec
    assert isinstance(spec, TrainSpec)
    for job in plan.jobs.values():
        if job.spec.step == "fetch" or (job.spec.step == "prepare" and job.spec.id in spec.parents):
            if not _can_run(plan, job):
                raise UserError(
                    f"{arguments.stage}'s rows are responses that do not exist yet. Run {job.spec.name} first."
                )
            with quiet():
                run_here(job.spec)
    chat, method = load_chat(spec.trained), pkgutil.resolve_name(spec.settings.implementation)
    marked = "\033[32m⟦{}⟧\033[0m" if sys.stdout.isatty() else "⟦{}⟧"
    if isinstance(spec.settings, Rl):
        print("The model goes on from these prompts.")
    else:
        print(
            "The score is read at the ⟦marked⟧ token."
            if spec.settings.makes == "reward"
            else "Trained tokens are ⟦marked⟧."
        )
    for number, example in enumerate(
        islice(load_stage_data(spec, chat, method.encode).train, max(0, arguments.rows)), 1
    ):
        for caption, sequence in zip(method.captions(example), example.sequences, strict=True):
            title = ", ".join(filter(None, [f"row {number}", caption]))
            print(f"\n--- {title}: {len(sequence.ids)} tokens, {sum(sequence.trained)} marked ---")
            for trained, run in groupby(zip(sequence.ids, sequence.trained, strict=True), key=lambda pair: pair[1]):
                text = printable(chat.tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False))
                print(marked.format(text) if trained else text, end="")
            print()
