"""The `fairl` command."""

import argparse
import os
import sys
from pathlib import Path

from fairl_steps import __version__
from fairl_steps.cli import commands
from fairl_steps.errors import Failure

EXAMPLES = """examples:
  fairl check my.yaml                     find mistakes, and see what each stage would do
  fairl show sft my.yaml                  see rows as the model does
  fairl run my.yaml                       run everything on this machine
  fairl run my.yaml --profile slurm dpo   anything else goes to Snakemake
  fairl pins my.yaml --refresh            move Hub models and datasets to their newest commits
  fairl serve-reward math --port 5000     serve a built-in reward"""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "fairl",
        description="LLM post-training as one reproducible pipeline.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"fairl {__version__}")
    subparsers = top.add_subparsers(required=True, metavar="command")
    made = {}
    for command in (commands.run, commands.check, commands.show, commands.pins, commands.serve_reward):
        name = command.__name__.replace("_", "-")
        made[name] = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        made[name].set_defaults(command=command)
    made["show"].add_argument("stage")
    made["show"].add_argument("-n", "--rows", type=int, default=3, help="how many (default: 3)")
    for name in ("check", "show", "pins"):
        made[name].add_argument("config", nargs="?", type=Path, help="default: config/config.yaml")
        made[name].add_argument("--configfile", type=Path, help="the same, as Snakemake spells it")
    made["run"].usage = "fairl run [config.yaml] [Snakemake's arguments]"
    made["pins"].add_argument("--refresh", action="store_true", help="pin the newest commits; what uses them reruns")
    made["serve-reward"].add_argument("reward", help="a name, or YAML such as '{name: length, target: 80}'")
    made["serve-reward"].add_argument("--host", default="127.0.0.1", help="default: this machine only")
    made["serve-reward"].add_argument("--port", type=int, default=5000)
    return top


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    arguments, others = parser().parse_known_args()
    if others and arguments.command is not commands.run:
        parser().error(f"unrecognized arguments: {' '.join(others)}")
    arguments.others = others
    try:
        arguments.command(arguments)
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
