"""The whole config, and the checks of the names that its parts call each other by."""

import re
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any, ClassVar, Self

from pydantic import model_validator

from fairl_steps.errors import suggest
from fairl_steps.settings.base import Names, Settings, key, problem
from fairl_steps.settings.methods import AnyStage, Rl
from fairl_steps.settings.resources import CpuResources, Resources
from fairl_steps.settings.sources import DataOrPath, Model, ModelOrPath
from fairl_steps.settings.tasks import AnyEvaluation, Inference, Task

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
RESERVED = ("base", "all", "preflight", "policy", "none")


class Config(Settings):
    """The top level. Paths are relative to the working directory."""

    synonyms: ClassVar = {"datasets": "data", "eval": "evaluation", "output_dir": "results"}

    name: str = key("experiment", "The experiment's folder under `results`. Default: the config file's stem.")
    results: str = key("results", "Where everything is written.")
    store: str | None = key(None, "Where artifacts are kept. Default: `<results>/store`.")
    scratch: str | None = key(None, "Where work in progress is kept; every node must see it. Default: in the store.")
    seed: int = key(0, "Seeds splits, training and sampling.", ge=0, lt=2**32)
    model: ModelOrPath | None = key(None, "The model called `base`. See [model](#model).")
    models: dict[str, ModelOrPath] = key({}, "Further models by name, usable wherever `base` is.")
    data: dict[str, DataOrPath] = key({}, "Datasets by name. See [data](#data).")
    stages: dict[str, AnyStage] = key({}, "Training stages by name. See [stages](#stages).")
    export: Names | None = key(None, "The stages whose merged model is linked under `models/`. Default: all.")
    merge_resources: CpuResources = key(Resources(), "[Resources](#resources) of merge jobs, which run on the CPU.")
    inference: dict[str, Inference] = key({}, "Inference jobs by name. See [inference](#inference).")
    evaluation: dict[str, AnyEvaluation] = key({}, "Evaluations by name. See [evaluation](#evaluation-mmlu).")
    rebuild_outdated: bool = key(False, "Rebuild results that a later fix to fairl would change.")

    @property
    def pretrained(self) -> dict[str, Model]:
        return ({"base": self.model} if self.model else {}) | self.models

    @property
    def exported(self) -> list[str]:
        return list(self.stages) if self.export is None else self.export

    def models_of(self, task: Task) -> list[str]:
        trained = [name for name, stage in self.stages.items() if stage.makes == "language"]
        return task.models or (["base"] if self.model else []) + trained

    def trained_on(self, model: str) -> list[str]:
        """The datasets of a stage and of all those that it descends from."""
        stage = self.stages.get(model)
        return self.trained_on(stage.start) + stage.datasets() if stage else []

    def stage_order(self) -> list[str]:
        """The stages, each after those that it needs."""
        graph = {name: [stage.start, *stage.helpers()] for name, stage in self.stages.items()}
        return [name for name in TopologicalSorter(graph).static_order() if name in self.stages]

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, data: Any) -> Any:
        sections = ("models", "data", "stages", "inference", "evaluation")
        return {k: v for k, v in data.items() if v is not None or k not in sections} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _names(self) -> Self:
        if self.name in ("", "store") or "/" in self.name or self.name.startswith("."):
            raise problem(f"'{self.name}' cannot name a folder beside the store. Choose another name.", "name")
        for path in ("name", "results"):
            if set(getattr(self, path)) & set("{}"):
                raise problem("holds a brace, which Snakemake would read as a wildcard. Choose another.", path)
        taken: dict[str, str] = {}
        for section in ("models", "stages", "inference", "evaluation", "data"):
            for name in getattr(self, section):
                if not NAME.fullmatch(name):
                    raise problem("a name may hold only letters, digits, '_', '-' and '.'.", section, name)
                if section != "data" and name in RESERVED:
                    raise problem(f"'{name}' is reserved. Choose another name.", section, name)
                if section != "data" and taken.setdefault(name, section) != section:
                    raise problem(f"'{name}' is also a name under {taken[name]}. Rename one of them.", section, name)
        return self

    @model_validator(mode="after")
    def _references(self) -> Self:
        if not (self.data or self.stages or self.inference or self.evaluation):
            raise problem("there is nothing to do. Add `data`, `stages`, `inference` or `evaluation`.")
        for name, stage in self.stages.items():
            self._model(stage.start, None if stage.makes == "reward" else "language", "stages", name, "from")
            for helper in stage.helpers():
                place = "critic" if helper == getattr(stage, "critic", None) else "rewards"
                self._model(helper, "reward", "stages", name, place)
            for dataset in stage.datasets():
                place = "sft_data" if isinstance(stage, Rl) and dataset == stage.sft_data else "data"
                _known(dataset, self.data, "dataset", "stages", name, place)
            if not any(self.data[mix.name].validation for mix in stage.data):
                for unused in filter(stage.changed, ("early_stopping", "eval_steps")):
                    fix = f"Add `validation: 0.05` to data.{stage.data[0].name}."
                    raise problem(f"needs validation rows. {fix}", "stages", name, unused)
        try:
            self.stage_order()
        except CycleError as error:
            loop = error.args[1]
            raise problem(f"stages need each other in a loop: {' -> '.join(loop)}.", "stages", loop[0]) from None
        for name in self.export or []:
            _known(name, self.stages, "stage", "export")
        for section in ("inference", "evaluation"):
            for name, task in getattr(self, section).items():
                self._task(task, section, name)
        return self

    def _task(self, task: Task, *where: str) -> None:
        models = self.models_of(task)
        if not models:
            raise problem("has no model to run. Set `model` at the top level, or list `models` here.", *where)
        if len(set(models)) < len(models):
            raise problem("lists a model twice.", *where, "models")
        for model in models:
            self._model(model, "language", *where, "models")
        if dataset := getattr(task, "data", None):
            _known(dataset, self.data, "dataset", *where, "data")
            if getattr(task, "split", None) == "validation" and not self.data[dataset].validation:
                raise problem(f"data.{dataset} holds out no rows. Set its `validation`.", *where, "split")

    def _model(self, name: str, kind: str | None, *where: str) -> None:
        if name == "base" and self.model is None:
            raise problem("needs `base`, but the config has no `model`. Add one, as a Hub id or a folder.", *where)
        _known(name, [*self.pretrained, *self.stages], "model or stage", *where)
        if kind and name in self.stages and self.stages[name].makes != kind:
            raise problem(f"'{name}' makes a {self.stages[name].makes} model, but a {kind} model is needed.", *where)


def _known(name: str, names: Iterable[str], noun: str, *where: str) -> None:
    if name not in names:
        raise problem(f"no {noun} is called '{name}'. {suggest(name, names)}", *where)
