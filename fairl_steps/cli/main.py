"""The `fairl` command. Those of its commands that need torch import it themselves, so that the others start at once."""

import argparse
from collections.abc import Callable
from pathlib import Path

from fairl_steps import __version__
from fairl_steps.cli import checking, reproduce, running, serving, storage, watching
from fairl_steps.cli.fai_rl.commands import import_recipes
from fairl_steps.cli.options import as_command

Command = Callable[[argparse.Namespace], None]
# Each command, with examples of its arguments.
COMMANDS: dict[str, tuple[Command, dict[str, str]]] = {
    "init": (running.init, {"my-project": "write a project to start from"}),
    "check": (checking.check, {"my.yaml": "find mistakes, and see what each stage would do"}),
    "show": (checking.show, {"sft my.yaml": "see rows as the model does"}),
    "run": (
        running.run,
        {
            "my.yaml": "run everything on this machine",
            "my.yaml dpo --profile slurm": "run one stage on a cluster",
            "my.yaml --set stages.dpo.beta=0.2": "change one key",
        },
    ),
    "status": (watching.status, {"my.yaml": "see what is done, and what an edit would rerun"}),
    "dag": (watching.dag, {"my.yaml -o jobs.svg": "draw the jobs"}),
    "logs": (watching.logs, {"dpo my.yaml": "follow a job"}),
    "chat": (serving.chat, {"dpo my.yaml": "talk to a model"}),
    "verify": (storage.verify, {"my.yaml": "check stored files against their hashes"}),
    "reproduce": (reproduce.reproduce, {"results/my/models/dpo": "make a model again from its manifest"}),
    "gc": (storage.gc, {"my.yaml": "list what could be deleted"}),
    "pins": (running.pins, {"my.yaml --refresh": "move to the Hub's newest commits"}),
    "import": (import_recipes, {"sft.yaml eval.yaml -o my.yaml": "turn FAI-RL's recipes into a config"}),
    "serve-reward": (serving.serve_reward, {"math --port 5000": "serve a built-in reward"}),
}


def _examples(*names: str) -> str:
    lines = [f"  fairl {f'{name} {given}':<40}{what}" for name in names for given, what in COMMANDS[name][1].items()]
    return "\n".join(["examples:", *lines])


def parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    about = "LLM post-training as one reproducible pipeline."
    top = argparse.ArgumentParser("fairl", description=about, epilog=_examples(*COMMANDS), formatter_class=style)
    top.add_argument("--version", action="version", version=f"fairl {__version__}")
    subparsers = top.add_subparsers(required=True, metavar="command")
    made = {}
    for name, (command, _) in COMMANDS.items():
        texts = {"help": command.__doc__, "description": command.__doc__, "epilog": _examples(name)}
        made[name] = subparsers.add_parser(name, formatter_class=style, allow_abbrev=False, **texts)  # type: ignore[arg-type]
        made[name].set_defaults(command=command)

    made["init"].add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")
    for name in ("show", "logs", "chat"):
        made[name].add_argument("stage")
    made["reproduce"].add_argument("model", help="a folder with a manifest.json, or a stage of the config")
    for name in COMMANDS.keys() - {"init", "import", "serve-reward"}:
        if name != "run":
            made[name].add_argument("config", nargs="?", type=Path, help="default: config/config.yaml")
            made[name].add_argument("--configfile", type=Path, help="the same, as Snakemake spells it")
        made[name].add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change one key")
    made["run"].usage = "fairl run [config.yaml] [--set KEY=VALUE] [Snakemake's targets and options]"
    made["show"].add_argument("-n", "--rows", type=int, default=3, help="how many (default: 3)")
    made["dag"].add_argument("-o", "--output", type=Path, help="default: results/<name>/dag.svg")
    made["logs"].add_argument("--no-follow", action="store_true", help="print what is there, and end")
    made["chat"].add_argument("--system", help="a system prompt")
    made["chat"].add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    made["chat"].add_argument("--max-new-tokens", type=int, default=256, help="default: 256")
    made["reproduce"].add_argument("--store", type=Path, help="an empty folder (default: under results/.reproduced)")
    made["gc"].add_argument("--delete", action="store_true", help="delete what is listed")
    made["gc"].add_argument(
        "--forget-missing", action="store_true", help="stop keeping the results of deleted experiments"
    )
    made["pins"].add_argument("--refresh", action="store_true", help="pin the newest commits; what uses them reruns")
    made["import"].add_argument("recipes", nargs="+", type=Path)
    made["import"].add_argument("-o", "--output", type=Path, help="a new file (default: print the config)")
    made["import"].add_argument("--num-gpus", type=int, default=1, help="what the recipes were run with (default: 1)")
    made["serve-reward"].add_argument("reward", help="a name, or YAML such as '{name: length, target: 80}'")
    made["serve-reward"].add_argument("--host", default="127.0.0.1", help="default: this machine only")
    made["serve-reward"].add_argument("--port", type=int, default=5000)
    return top


def main() -> None:
    arguments, others = parser().parse_known_args()
    # argparse gives up on an optional positional argument once it has passed an option.
    if len(others) == 1 and not others[0].startswith("-") and getattr(arguments, "config", "") is None:
        arguments.config = Path(others.pop())
    if others and arguments.command is not running.run:
        parser().error(f"unrecognized arguments: {' '.join(others)}")
    arguments.others = others
    with as_command():
        arguments.command(arguments)


if __name__ == "__main__":
    main()
