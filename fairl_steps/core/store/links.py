"""The experiment's folder: links into the store, under the config's names."""

import os
from pathlib import Path

from fairl_steps.core.errors import UserError
from fairl_steps.core.plan.graph import Plan
from fairl_steps.core.store.records import record_plan

PATTERNS: tuple[str, ...] = ("data/*", "stages/*", "models/*", "best/*", "overlap/*", "inference/*/*", "evaluation/*/*")
PATTERNS += ("report", "report.html")


def update_links(plan: Plan, unfinished: set[str]) -> None:
    """Link what is finished, and unlink all else, so that no name leads to the result of other settings."""
    wanted: dict[Path, str] = {}
    for link in (plan.folder / name for name in [*plan.links, "report.html"]):
        if link.exists() and not link.is_symlink():
            raise UserError(f"{link} is in the way: fairl keeps a link into the store there. Move it elsewhere.")
    for name, artifact in plan.links.items():
        link = plan.folder / name
        if artifact not in unfinished:
            # Relative, so that a project can be moved.
            wanted[link] = os.path.relpath((plan.store.root / artifact).resolve(), link.parent.resolve())
    if plan.folder / "report" in wanted:
        wanted[plan.folder / "report.html"] = "report/report.html"
    record_plan(plan, unfinished)
    for pattern in PATTERNS:
        for link in list(plan.folder.glob(pattern)):
            if link.is_symlink() and os.readlink(link) != wanted.get(link):
                link.unlink()
                if link.parent != plan.folder and not any(link.parent.iterdir()):
                    link.parent.rmdir()
    for link, target in wanted.items():
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
