"""The commands that start a project and run it: `init`, `run` and `pins`."""

import json
import os
import re
import shutil
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from fairl_steps import PROJECT, SNAKEFILE
from fairl_steps.cli.options import places_of
from fairl_steps.core.errors import UserError
from fairl_steps.core.plan.sources import Sources
from fairl_steps.core.settings.load import COMMAND

THIN_SNAKEFILE = """# Every rule comes from the config, through the installed fairl. Rules of your own can follow.
import fairl_steps

workflow.include(fairl_steps.SNAKEFILE, overwrite_default_target=True)
"""


def init(arguments: Namespace) -> None:
    """Write a working project: a sample config with its data, recipes, and profiles for a workstation and Slurm."""
    folder: Path = arguments.folder
    if taken := [name for name in ("Snakefile", "config", "profiles", "slurm") if os.path.lexists(folder / name)]:
        raise UserError(f"{folder / taken[0]} already exists, and would be overwritten. Name an empty folder.")
    for name in ("config", "profiles"):
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "slurm").symlink_to("profiles/slurm")
    (folder / "Snakefile").write_text(THIN_SNAKEFILE, encoding="utf-8")
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text(".snakemake/\nresults/\n", encoding="utf-8")
    print(f"Wrote a project in {folder.absolute()}. There, `fairl run` trains the sample in config/config.yaml.")


def snakemake_command(
    files: Sequence[str], assignments: Sequence[str], others: list[str], quiet: bool
) -> tuple[list[str], dict]:
    """The command that runs a config, and its environment."""
    placed = any(re.match("--profile|--cores|--jobs|-[cj]", word) for word in others)
    options = ["--quiet", "rules", "host"] * quiet
    options += ["--cores=all"] * (not placed)
    environment = os.environ | {COMMAND: json.dumps({"files": files, "set": assignments})}
    return [sys.executable, "-m", "snakemake", *others, *options], environment


def run(arguments: Namespace) -> None:
    """Run the pipeline. Targets and options that fairl does not know go to Snakemake."""
    others = arguments.others
    configs = [n for n, word in enumerate(others) if word.lower().endswith((".yaml", ".yml", ".json"))]
    takes_files = any(re.match("--configfile", word) for word in others)
    files = [others.pop(configs[0])] if configs and not (takes_files and configs[0]) else []
    own = Path("Snakefile").is_file() and "fairl_steps" in Path("Snakefile").read_text(errors="replace")
    named = any(re.match("-s$|--snakefile", word) for word in others)
    quiet = not any(re.match("-q|--quiet|-n|--dry|-p|--verbose", word) for word in others)
    command, environment = snakemake_command(files, arguments.set, others, quiet)
    os.execve(sys.executable, command + ([] if own or named else ["--snakefile", SNAKEFILE]), environment)


def pins(arguments: Namespace) -> None:
    """List the Hub commits that runs are pinned to."""
    sources = Sources(places_of(arguments).results)
    before = dict(sources.pins)
    if arguments.refresh:
        sources.refresh_pins()
    for name, commit in sources.pins.items():
        print(f"{name}  {commit}" + (f"  (was {before[name][:12]})" if before[name] != commit else ""))
    if not sources.pins:
        print("Nothing is pinned yet: a run pins each Hub model and dataset when it first sees it.")
