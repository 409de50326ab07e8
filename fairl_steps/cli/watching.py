"""The commands that show how far a run has come: `status`, `dag` and `logs`."""

import time
from argparse import Namespace
from collections import Counter

from fairl_steps.cli.options import plan_of, printable
from fairl_steps.core.errors import UserError, suggest
from fairl_steps.core.files import atomic
from fairl_steps.core.plan.build import boxes
from fairl_steps.core.plan.status import states
from fairl_steps.core.store.artifacts import Store
from fairl_steps.core.store.locks import is_held
from fairl_steps.core.store.records import is_live
from fairl_steps.lib.dag import columns, draw
from fairl_steps.lib.scores.wording import table

# The state that a box of several jobs shows is the first of these that any of them has.
URGENCY = ("failed", "running", "out of date", "waiting", "to do", "done", "not needed")


def status(arguments: Namespace) -> None:
    """List what is done, running, failed or out of date, and which setting or file made it so."""
    plan = plan_of(arguments)
    rows = [
        [plan.jobs[artifact].spec.name, state, printable(note)]
        for artifact, (state, note) in states(plan).items()
        if state in ("running", "failed") or (state != "not needed" and plan.jobs[artifact].spec.store != plan.checks)
    ]
    counts = Counter(state for _, state, _ in rows)
    print(table(rows), ", ".join(f"{counts[state]} {state}" for state in URGENCY if counts[state]), sep="\n\n")


def dag(arguments: Namespace) -> None:
    """Draw the graph of jobs as an SVG file, coloured by their state, and print it in outline."""
    plan = plan_of(arguments)
    graph, found = boxes(plan), states(plan)
    shown = {name: min((found[job][0] for job in node.ids), key=URGENCY.index) for name, node in graph.items()}
    captions = {name: f"{len(node.ids)} jobs, " * bool(node.ids[1:]) + shown[name] for name, node in graph.items()}
    with atomic(output := arguments.output or plan.folder / "dag.svg") as file:
        file.write(draw(graph, captions, shown))
    order = [name for layer in columns(graph) for name in layer]
    rows = [[name, captions[name], "after " * bool(graph[name].needs) + ", ".join(graph[name].needs)] for name in order]
    print(table(rows), f"Drawn in {output}", sep="\n\n")


def logs(arguments: Namespace) -> None:
    """Print a job's log, and follow it for as long as the job runs or waits. A sweep's name stands for all its jobs."""
    plan = plan_of(arguments)
    names = [*plan.targets, *(log.stem for log in plan.folder.glob("logs/*.log"))]
    if arguments.stage not in names:
        raise UserError(f"no job is called '{arguments.stage}'. {suggest(arguments.stage, names)}")
    jobs = [plan.jobs[artifact] for artifact in plan.targets.get(arguments.stage, [])]
    read = dict.fromkeys(list(map(plan.log, jobs)) or [plan.folder / "logs" / f"{arguments.stage}.log"], 0)

    def goes_on() -> bool:
        stores = [(Store(job.spec.store), job.spec.id) for job in jobs]
        if any(is_held(store.lock_file(artifact)) for store, artifact in stores):
            return True
        return not all(store.manifest(artifact) for store, artifact in stores) and is_live(plan.folder)

    while True:
        following = goes_on() and not arguments.no_follow  # Asked first, so that the job's last lines are not missed.
        for log in (log for log in read if log.exists()):
            with log.open("rb") as file:
                file.seek(read[log])
                text, newline, rest = file.read().rpartition(b"\n")
            read[log] += len(text + newline)
            for line in (text + newline + rest * (not following)).decode(errors="replace").splitlines():
                print(f"{log.stem}: " * (len(read) > 1) + printable(line), flush=True)
        if not following:
            break
        time.sleep(1)
    if not any(log.exists() for log in read):
        print(f"{arguments.stage} has no log here: it has not started, or another experiment made its result.")
