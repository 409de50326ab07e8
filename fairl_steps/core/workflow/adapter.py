"""The bridge from the Snakefile: reads Snakemake's command line and the config, and returns the rules."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from snakemake.cli import get_profile_dir, parse_args
from snakemake.logging import logger

from fairl_steps.core.errors import UserError
from fairl_steps.core.files import read_json
from fairl_steps.core.plan.build import build_plan
from fairl_steps.core.plan.graph import Plan
from fairl_steps.core.plan.pending import schedule
from fairl_steps.core.plan.sources import Sources
from fairl_steps.core.settings.config import Config
from fairl_steps.core.settings.document import Document
from fairl_steps.core.settings.load import COMMAND, DEFAULT_CONFIG, load_config, load_site
from fairl_steps.core.workflow.rules import Rule, Rules
from fairl_steps.core.workflow.run import FROZEN, Run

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


def _forced(arguments: Namespace, pattern: str) -> set[str]:
    """`pattern` is how the workflow names fairl's rules, such as `fairl_*`."""
    if arguments.forceall:
        return {"*"}
    prefix, _, suffix = pattern.partition("*")
    names = [*(arguments.forcerun or []), *(arguments.targets if arguments.force else [])]
    return {n.removeprefix(prefix).removesuffix(suffix) for n in names if n.startswith(prefix) and n.endswith(suffix)}


def _site_file(arguments: Namespace) -> Path | None:
    if arguments.executor != "slurm":
        return None
    profiles = [arguments.profile] if isinstance(arguments.profile, str) else arguments.profile or []
    files = [found[0] / "site.yaml" for found in map(get_profile_dir, profiles) if found]
    return next((file for file in reversed(files) if file.exists()), Path("site.yaml"))


def _settings(workflow: Any, config: dict[str, Any]) -> tuple[Config, Document]:
    if not workflow.modifier.is_main_snakefile():  # As a module, fairl has the `config` that it is given.
        files = config.get("extends", [] if config else DEFAULT_CONFIG)
        paths = list(map(Path, files if isinstance(files, list) else [files]))
        return load_config(paths, {name: value for name, value in config.items() if name != "extends"})
    given, command = workflow.config_settings, json.loads(os.environ.get(COMMAND, "{}"))
    paths = [_shortest(Path(path)) for path in [*command.get("files", []), *given.configfiles]]
    return load_config(paths or [DEFAULT_CONFIG], given.config, command.get("set", []))


def _install_hooks(workflow: Any, run: Run) -> None:
    """Not through `onstart:` and its like, which a module cannot have and a user's own would replace."""
    execute, is_main = workflow.execute, workflow.modifier.is_main_snakefile()
    names = workflow.globals

    def hooked(*arguments: Any, **named: Any) -> Any:
        # Snakemake copies the Snakefile's globals for every job, and has added one for every rule, which nothing reads.
        for rule in run.jobs:
            names.pop(f"__{run.rule_name(rule.name)}", None)
        start, succeed, fail = workflow._onstart, workflow._onsuccess, workflow._onerror

        def on_start(log: Any) -> None:
            with plain_errors():
                run.start()
            if is_main:
                workflow.config_settings.configfiles = []  # Or a queued job would fail once its file is gone.
            start(log)

        def on_end(succeeded: bool, log: Any) -> None:
            run.finish(succeeded)
            (succeed if succeeded else fail)(log)

        workflow._onstart = on_start
        workflow._onsuccess, workflow._onerror = partial(on_end, True), partial(on_end, False)
        return execute(*arguments, **named)

    workflow.execute = hooked


def load_rules(workflow: Any, config: dict[str, Any]) -> Rules:
    if FROZEN in os.environ:
        frozen = read_json(Path(os.environ[FROZEN]))
        return Rules(**frozen | {"jobs": [Rule(**values) for values in frozen["jobs"]]})
    # While it reads the Snakefile, Snakemake does not yet tell which jobs are forced or which executor runs them.
    arguments = parse_args(sys.argv[1:])[1]
    # Snakemake finds no record of its own for receipts that come from the store, and none is needed.
    logger.addFilter(lambda record: "missing provenance/metadata" not in str(record.msg))
    pattern = workflow.modifier.modify_rulename("*")
    forced, site_file = _forced(arguments, pattern), _site_file(arguments)

    with plain_errors():
        settings, document = _settings(workflow, config)
        sources = Sources(Plan(settings).results)

        def planner(chosen: set[str]) -> tuple[Plan, set[str]]:
            plan = build_plan(settings, document, site_file, forced, sources, chosen)
            return plan, schedule(plan, forced)

        run = Run(planner, load_site(site_file) if site_file else None, lambda name: pattern.replace("*", name))
        if not any(getattr(arguments, flag, False) for flag in LOOKING_ONLY):
            run.link_if_idle()
    _install_hooks(workflow, run)
    return run


def _shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
