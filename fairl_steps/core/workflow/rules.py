"""What the Snakefile defines its rules from."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairl_steps.core.errors import UserError, suggest


@dataclass
class Rule:
    name: str
    step: str
    receipt: str
    # A function, for a job whose spec is known only once the jobs before it have run.
    spec_file: str | Callable[[Any], str]
    log: str
    threads: int
    local: bool
    resources: dict[str, Any]
    needs: list[str] = field(default_factory=list)
    done: bool = False
    retries: int = 0


@dataclass
class Rules:
    """By itself it serves a process that Snakemake starts for one job, which must not plan again."""

    jobs: list[Rule]
    # Where the files that other workflows ask for are linked.
    shelf: str
    # The experiment's links, with the ids that they lead to.
    links: dict[str, str]
    aliases: dict[str, list[str]] = field(default_factory=dict)
    wanted: list[str] = field(default_factory=list)
    # The ids of unfinished results, with their receipts.
    awaited: dict[str, str] = field(default_factory=dict)
    python: str = sys.executable

    def link_of(self, path: str) -> str:
        for link in (Path(path), *Path(path).parents):
            if str(link) in self.links:
                return str(link)
        raise UserError(f"'{path}' is none of fairl's results. {suggest(path, self.links)}")

    def result(self, path: str) -> str:
        """A result such as `evaluation/mmlu/sft/summary.json` or `models/sft`, as an input for another workflow's rule.

        It is a link whose name holds the fingerprint, so that rule runs again exactly when the result is another.
        """
        path = "report/report.html" if path == "report.html" else path.strip("/")
        link = self.link_of(path)
        kind = "files" if path != link and Path(path).suffix else "folders"
        return f"{self.shelf}/{kind}/{self.links[link]}/{path.replace('/', '+')}"
