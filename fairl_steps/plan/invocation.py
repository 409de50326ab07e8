"""The bridge from the Snakefile: reads Snakemake's command line and the config, and returns the rules."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snakemake.cli import get_profile_dir, parse_args
from snakemake.logging import logger

from fairl_steps.errors import UserError
from fairl_steps.plan.build import build_plan
from fairl_steps.plan.pending import schedule
from fairl_steps.plan.run import Rule, Rules, Run
from fairl_steps.settings.load import DEFAULT_CONFIG, load_config, load_site

LOOKING_ONLY = (
    "dryrun",
    "dag",
    "rulegraph",
    "filegraph",
    "d3dag",
    "list_rules",
    "list_target_rules",
    "summary",
    "unlock",
)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Show a user's mistake as its message alone."""
    try:
        yield
    except (UserError, OSError) as error:
        print(f"\n{error}\n", file=sys.stderr)
        raise SystemExit(1) from None


def _forced(arguments: Namespace) -> set[str]:
    if arguments.forceall:
        return {"*"}
    return set(arguments.forcerun or []) | set(arguments.targets if arguments.force else [])


def _site_file(arguments: Namespace) -> Path | None:
    if arguments.executor != "slurm":
        return None
    profiles = [arguments.profile] if isinstance(arguments.profile, str) else arguments.profile or []
    files = [found[0] / "site.yaml" for found in map(get_profile_dir, profiles) if found]
    return next((file for file in reversed(files) if file.exists()), Path("site.yaml"))


def load_rules(workflow: Any, config: dict[str, Any]) -> Rules:
    if "frozen_rules" in config:
        return Rules([Rule(**values) for values in config["frozen_rules"]])
    # While it reads the Snakefile, Snakemake does not yet tell which jobs are forced or which executor runs them.
    arguments = parse_args(sys.argv[1:])[1]
    given = workflow.config_settings
    # Snakemake finds no record of its own for receipts that come from the store, and none is needed.
    logger.addFilter(lambda record: "missing provenance/metadata" not in str(record.msg))

    def freeze(rules_file: Path) -> None:
        given.configfiles = [rules_file.absolute()]

    with plain_errors():
        paths = [_shortest(Path(path)) for path in given.configfiles] or [
            Path(os.environ.get("FAIRL_CONFIG", DEFAULT_CONFIG))
        ]
        forced, site_file = _forced(arguments), _site_file(arguments)
        plan = build_plan(*load_config(paths, given.config), site_file, forced)
        run = Run(plan, schedule(plan, forced), load_site(site_file) if site_file else None, freeze)
        if not any(getattr(arguments, flag, False) for flag in LOOKING_ONLY):
            run.link_if_idle()
    return run


def _shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
