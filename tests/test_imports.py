"""Imports point one way."""

import re

from project import ROOT

BASICS = {"errors", "files", "progress", "settings"}
SHARED = BASICS | {"jobs", "data", "models", "rewards"}
ALLOWED = {
    "settings": BASICS,
    "jobs": BASICS,
    "report": BASICS | {"jobs", "data"},
    "fai_rl": BASICS | {"jobs", "data", "rewards"},
    "plan": BASICS | {"jobs", "report"},
    "data": BASICS | {"jobs"},
    "models": BASICS | {"jobs", "data"},
    "rewards": SHARED,
    "preflight": SHARED | {"train"},
    "cli": SHARED | {"plan", "report", "fai_rl"},
}


def test_no_package_imports_one_above_it():
    for path in (ROOT / "fairl_steps").glob("*/*.py"):
        package = path.parent.name
        imported = set(re.findall(r"(?:from|import) fairl_steps\.(\w+)", path.read_text()))
        assert imported <= ALLOWED.get(package, SHARED) | {package}, path
