"""What each `fairl` command does. Those that need torch import it themselves, so that the others start at once."""

import os
import re
import sys
from argparse import Namespace
from itertools import groupby, islice
from pathlib import Path

import yaml
from pydantic import create_model

from fairl_steps.errors import UserError, suggest
from fairl_steps.files import read_json
from fairl_steps.jobs.supervisor import run_here
from fairl_steps.plan.build import Plan, build_plan
from fairl_steps.plan.pending import add_preflight
from fairl_steps.plan.sources import Sources
from fairl_steps.progress import quiet
from fairl_steps.report.summary import overlap_warning
from fairl_steps.settings.base import Settings
from fairl_steps.settings.load import DEFAULT_CONFIG, Document, Loader, load_config
from fairl_steps.settings.rewards import BUILT_IN, AnyReward
from fairl_steps.settings.specs import TrainSpec

SNAKEFILE = Path(__file__).parents[2] / "Snakefile"


def _config_files(arguments: Namespace) -> list[Path]:
    return [arguments.config or arguments.configfile or DEFAULT_CONFIG]


def _plan(arguments: Namespace) -> Plan:
    return build_plan(*load_config(_config_files(arguments)))


def run(arguments: Namespace) -> None:
    """Run the pipeline with Snakemake."""
    others = arguments.others
    if others and others[0].lower().endswith((".yaml", ".yml", ".json")):
        # Not --configfile, or Snakemake would parse it first, with less to say about a mistake.
        os.environ["FAIRL_CONFIG"] = others.pop(0)
    placed = any(re.match("--profile|--cores|--jobs|-[cj]", word) for word in others)
    snakefile = [] if Path("Snakefile").exists() else ["--snakefile", str(SNAKEFILE)]
    os.execv(sys.executable, [sys.executable, "-m", "snakemake", *others, *snakefile, *["--cores=all"] * (not placed)])


def check(arguments: Namespace) -> None:
    """Go through the whole pipeline without training, and report what each stage would do."""
    from fairl_steps.data.values import describe

    plan = _plan(arguments)
    for job in plan.jobs.values():
        if job.spec.step in ("fetch", "prepare"):
            with quiet(job.spec.step == "prepare"):
                run_here(job.spec)
        if job.spec.step == "prepare":
            report = read_json(plan.store.root / job.spec.id / "report.json")
            print(f"{job.spec.name}: {report['shape']}; {describe(report)}", flush=True)
    preflight = add_preflight(plan, set(plan.jobs), forced=True)
    with quiet():
        run_here(preflight)
    reports = read_json(preflight.store / preflight.id / "checks.json")
    for name, report in reports.items():
        print(f"{name}: {report['summary']}", *(f"  warning: {line}" for line in report["warnings"]), sep="\n")
    warnings = sum(len(report["warnings"]) for report in reports.values())
    for link, artifact in plan.links.items():
        if link.startswith("overlap/"):
            with quiet():
                run_here(plan.jobs[artifact].spec)
            finding = overlap_warning(link.removeprefix("overlap/"), plan.store.root / artifact)
            print(f"{link.replace('/', '_')}: {f'warning: {finding}' if finding else 'none'}")
            warnings += bool(finding)
    print(f"\nNo errors, and {warnings or 'no'} warning{'s' * (warnings != 1)}.")


def show(arguments: Namespace) -> None:
    """Print a stage's rows as the model sees them, with the trained tokens marked."""
    plan = _plan(arguments)
    if arguments.stage not in plan.config.stages:
        raise UserError(f"no stage is called '{arguments.stage}'. {suggest(arguments.stage, plan.config.stages)}")
    from fairl_steps.data.tokenized import load_stage_data
    from fairl_steps.models.loading import load_chat

    spec = plan.job(arguments.stage).spec
    assert isinstance(spec, TrainSpec)
    with quiet():
        for job in plan.jobs.values():
            if job.spec.step == "fetch" or (job.spec.step == "prepare" and job.spec.id in spec.parents):
                run_here(job.spec)
    chat = load_chat(spec.trained)
    marked = "\033[32m⟦{}⟧\033[0m" if sys.stdout.isatty() else "⟦{}⟧"
    legend = {
        "comparison": "The score is read at the ⟦marked⟧ token.",
        "prompt": "The model goes on from these prompts.",
    }
    print(legend.get(spec.settings.examples, "Trained tokens are ⟦marked⟧."))
    for number, example in enumerate(islice(load_stage_data(spec, chat).train, max(0, arguments.rows)), 1):
        sides = [", chosen", ", rejected"] if spec.settings.examples in ("preference", "comparison") else []
        for side, sequence in zip(sides or [""] * len(example.sequences), example.sequences, strict=True):
            print(f"\n--- row {number}{side}: {len(sequence.ids)} tokens, {sum(sequence.trained)} marked ---")
            for trained, run in groupby(zip(sequence.ids, sequence.trained, strict=True), key=lambda pair: pair[1]):
                text = chat.tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
                # A row's control characters are shown, and not obeyed by the terminal.
                text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
                print(marked.format(text) if trained else text, end="")
            print()


def pins(arguments: Namespace) -> None:
    """List the Hub commits that runs are pinned to."""
    sources = Sources(Path(load_config(_config_files(arguments))[0].results).expanduser())
    before = dict(sources.pins)
    if arguments.refresh:
        sources.refresh_pins()
    for name, commit in sources.pins.items():
        print(f"{name}  {commit}" + (f"  (was {before[name][:12]})" if before[name] != commit else ""))
    if not sources.pins:
        print("Nothing is pinned yet: a run pins each Hub model and dataset when it first sees it.")


def serve_reward(arguments: Namespace) -> None:
    """Serve a built-in reward over HTTP, for `url` rewards."""
    from fairl_steps.rewards.server import make_server

    try:
        written = yaml.load(arguments.reward, Loader)
    except yaml.YAMLError:
        raise UserError(f"{arguments.reward} is neither a reward's name nor valid YAML.") from None
    holder = create_model("Holder", __base__=Settings, reward=(AnyReward, ...))
    reward = Document("the command line", {"reward": written}).validate(holder).reward  # type: ignore[attr-defined]
    if reward.kind not in BUILT_IN:
        raise UserError(f"only built-in rewards can be served: {', '.join(BUILT_IN)}.")
    try:
        server = make_server(reward, arguments.host, arguments.port)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {arguments.host}:{arguments.port} ({error}). Choose another.") from None
    print(f"serving {reward.kind} at http://{arguments.host}:{server.server_port}", flush=True)
    server.serve_forever()
