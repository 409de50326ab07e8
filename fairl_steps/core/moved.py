"""Keeps the module paths importable that the first release's contributor's guide named."""

import importlib
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, with the modules that now hold its names. A package holds none itself.
MOVED = {
    "errors": ["core.errors"],
    "files": ["core.files"],
    "progress": ["core.progress"],
    "settings": [],
    "settings.sources": ["core.settings.sources"],
    "settings.base": ["core.settings.base"],
    "settings.methods": ["core.settings.training", "core.settings.rl", "train.methods"],
    "settings.rewards": ["core.settings.rewards", "lib.rewards.kinds"],
    "settings.specs": ["core.specs", "train.jobs", "infer.jobs"],
    "settings.tasks": ["core.settings.tasks", "evaluate.tasks"],
    "settings.training": ["core.settings.training"],
    "data": [],
    **{f"data.{name}": [f"lib.data.{name}"] for name in ("chat", "examples", "messages", "stored", "values")},
    "data.held_out": ["evaluate.held_out"],
    "models": [],
    "models.forward": ["lib.prefix.forward"],
    "models.likelihood": ["lib.prefix.likelihood"],
    "models.loading": ["lib.models.loading"],
    "models.serving": ["infer.task_runtime", "lib.parts"],
    "rewards": [],
    "rewards.base": ["lib.rewards.base"],
    "rewards.built_in": ["lib.rewards.built_in"],
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return (
            ModuleSpec(name, self, is_package=not MOVED[rest]) if package == "fairl_steps" and rest in MOVED else None
        )

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.partition(".")[2]]:
            names = vars(importlib.import_module(f"fairl_steps.{home}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
