"""Builds the plan: one job for each distinct result that a config asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fairl_steps.errors import UserError
from fairl_steps.jobs.store import Store
from fairl_steps.plan.deepspeed import read_deepspeed
from fairl_steps.plan.downloads import without_secrets
from fairl_steps.plan.fingerprint import VERSIONS, fingerprint
from fairl_steps.plan.sources import Sources, function_file
from fairl_steps.settings.config import Config
from fairl_steps.settings.formats import MMLU_FILE, format_of
from fairl_steps.settings.load import Document
from fairl_steps.settings.methods import Rl
from fairl_steps.settings.rewards import FunctionReward, ModelReward, ServerReward, Unhashable
from fairl_steps.settings.sources import Data
from fairl_steps.settings.specs import (
    DataRef,
    FetchSpec,
    MergeSpec,
    ModelRef,
    OverlapSpec,
    PrepareSpec,
    Spec,
    TaskSpec,
    TrainSpec,
)
from fairl_steps.settings.tasks import Generative, Gsm8k, Inference, MultipleChoice, Task
from fairl_steps.settings.training import Stage

S = TypeVar("S", bound=Spec)


@dataclass
class Job:
    spec: Spec
    # Ids of the jobs to finish first: the parents, and downloads.
    needs: list[str]
    # Whether `all` wants it for its own sake, and not only as a means to another job.
    wanted: bool = True
    on_submit_host: bool = False
    outdated: bool = False


@dataclass
class Plan:
    config: Config
    folder: Path
    store: Store
    scratch: Path
    # By id, each after those that it needs.
    jobs: dict[str, Job] = field(default_factory=dict)
    # Every name that a user can give Snakemake, with the ids that it stands for.
    targets: dict[str, list[str]] = field(default_factory=dict)
    # Paths under the experiment's folder, with the ids that they lead to.
    links: dict[str, str] = field(default_factory=dict)

    def job(self, name: str) -> Job:
        return self.jobs[self.targets[name][0]]


def identity(model: ModelRef) -> Any:
    """What stands for a model in a fingerprint."""
    root = model.root
    return model.stage or [root.content, root.dtype, root.chat_template]


def artifacts(*models: ModelRef) -> list[str]:
    return [artifact for model in models for artifact in (model.stage, model.merged) if artifact]


class Builder:
    def __init__(self, config: Config, document: Document, site: Path | None, forced: set[str]) -> None:
        self.config, self.document, self.site, self.forced = config, document, site, forced
        results = Path(config.results).expanduser()
        store = Path(config.store).expanduser() if config.store else results / "store"
        scratch = Path(config.scratch).expanduser() if config.scratch else store / ".scratch"
        self.plan = Plan(config, results / config.name, Store(store), scratch)
        self.sources = Sources(results)
        self.data: dict[str, DataRef] = {}
        self.models: dict[str, ModelRef] = {}
        self.downloads: dict[Path, str] = {}

    def build(self) -> Plan:
        config = self.config
        try:
            for name, data in config.data.items():
                self.data[name] = self._prepare(name, data, "data", name)
                self.plan.links[f"data/{name}"] = self.data[name].id
            for name in config.stage_order():
                self._stage(name, config.stages[name])
            for name in config.exported:
                self.plan.links[f"models/{name}"] = merged = self._merge(name)
                self.plan.jobs[merged].wanted = True
            for section in ("inference", "evaluation"):
                for name, task in getattr(config, section).items():
                    self._task(section, name, task)
        finally:
            self.sources.save()
        return self.plan

    @contextmanager
    def _at(self, *key: str | int) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.document.locate(*key)}: {error}") from None

    def _name(self, name: str, ids: list[str], where: str) -> None:
        if self.plan.targets.setdefault(name, ids) != ids:
            raise UserError(
                f"{where}: two jobs would be called '{name}'. Rename one of the things that make that name."
            )

    def _add(self, cls: type[S], kind: str, ingredients: dict[str, Any], key: tuple[str, ...], **values: Any) -> S:
        """Add a job, unless one with the same fingerprint is there: then its name is an alias for that one."""
        name, where = values["name"], self.document.locate(*key)
        version = newest = VERSIONS[kind]
        artifact = fingerprint(kind, version, ingredients)
        if not (self.config.rebuild_outdated or {name, "*"} & self.forced):
            older = ((number, fingerprint(kind, number, ingredients)) for number in range(newest, 0, -1))
            stored = (pair for pair in older if newest > 1 and self.plan.store.manifest(pair[1]))
            version, artifact = next(stored, (version, artifact))
        values = {"store": self.plan.store.root, "scratch": self.plan.scratch, "site": self.site} | values
        spec = cls(id=artifact, version=version, where=where, **values)
        used = [values.get("start"), values.get("model"), *values.get("helpers", {}).values()]
        downloads = [self.downloads.get(model.root.folder) for model in used if isinstance(model, ModelRef)]
        needs = list(dict.fromkeys(spec.parents + [download for download in downloads if download]))
        self.plan.jobs.setdefault(artifact, Job(spec, needs, kind not in ("fetch", "merge"), outdated=version < newest))
        self._name(name, [artifact], where)
        return spec

    def _prepare(self, name: str, settings: Data | MultipleChoice, *key: str) -> DataRef:
        rows = isinstance(settings, Data)
        with self._at(*key, "path"):
            split = settings.split if rows else None
            source = self.sources.data(settings.path, settings.revision, split, whole_folder=not rows)
            if isinstance(settings, Data) and settings.subset and source.kind != "hub":
                raise UserError("`subset` has no effect on files. Remove it.")
        settings = settings.model_copy(update={"path": without_secrets(settings.path)})
        if isinstance(settings, Data):
            files: list[Any] = [[format_of(Path(path)), content] for path, content in source.files.items()]
            seed = self.config.seed if settings.validation else None
            ingredients: dict[str, Any] = {"settings": settings, "seed": seed}
        else:
            # In MMLU's layout, a file's name gives its subject and split.
            files = [
                [Path(path).name if MMLU_FILE.fullmatch(Path(path).name) else None, content]
                for path, content in source.files.items()
            ]
            ingredients = {"task": settings.task, "split": settings.split, "subjects": sorted(settings.subjects or [])}
            ingredients["examples"] = source.kind != "files" and settings.task != "mmlu" and settings.shots > 0
        ingredients |= {"files": files, "revision": source.revision}
        spec = self._add(
            PrepareSpec,
            "data" if rows else "questions",
            ingredients,
            key,
            name=f"prepare_{name}",
            step="prepare",
            settings=settings,
            source=source,
            seed=self.config.seed,
            **({"resources": settings.resources} if rows else {}),
        )
        self.plan.jobs[spec.id].on_submit_host = source.kind == "hub"
        return DataRef(name=name, id=spec.id, settings=settings if rows else Data(path=settings.path))

    def _model(self, name: str) -> ModelRef:
        if name not in self.models:
            key = ("model",) if name == "base" else ("models", name)
            with self._at(*key):
                root = self.sources.model(self.config.pretrained[name])
            self.models[name] = ModelRef(name=name, root=root)
            if root.revision:
                values = {
                    "name": f"fetch_{name}",
                    "step": "fetch",
                    "store": self.plan.scratch / "checks",
                    "model": root,
                }
                spec = self._add(
                    FetchSpec, "fetch", {"folder": str(root.folder), "code": root.trust_remote_code}, key, **values
                )
                self.plan.jobs[spec.id].on_submit_host = True
                self.downloads[root.folder] = spec.id
        return self.models[name]

    def _plain(self, name: str) -> ModelRef:
        """A model as plain weights: an adapter stage is merged first."""
        model, stage = self._model(name), self.config.stages.get(name)
        return model.model_copy(update={"merged": self._merge(name)}) if stage and stage.lora else model

    def _merge(self, name: str) -> str:
        model = self._model(name)
        values = {"name": f"merge_{name}", "step": "merge", "model": model, "parents": artifacts(model)}
        resources = self.config.merge_resources
        return self._add(MergeSpec, "merge", {"stage": model.stage}, ("stages", name), resources=resources, **values).id

    def _stage(self, name: str, stage: Stage) -> None:
        key = ("stages", name)
        with self._at(*key, "resources", "deepspeed"):
            deepspeed = read_deepspeed(stage)
        stage = stage.model_copy(update={"learning_rate": stage.peak_learning_rate})
        start = self._model(stage.start) if stage.quantize else self._plain(stage.start)
        helpers = {helper: self._plain(helper) for helper in stage.helpers()}
        data = {dataset: self.data[dataset] for dataset in stage.datasets()}
        seed = self.config.seed if stage.seed is None else stage.seed
        files: dict[str, str] = {}
        ingredients = {
            "settings": stage,
            "seed": seed,
            "start": identity(start),
            "data": [self.data[dataset].id for dataset in stage.datasets()],
            "micro_batch_size": stage.fixed_micro_batch if stage.couples_rows else None,
            "eval_steps": stage.eval_steps if stage.early_stopping else None,
        }
        if isinstance(stage, Rl):
            ingredients["rewards"] = [
                self._reward(reward, files, *key, "rewards", i) for i, reward in enumerate(stage.rewards)
            ]
            critic = getattr(stage, "critic", None)
            ingredients["critic"] = identity(helpers[critic]) if critic in helpers else critic
        spec = self._add(
            TrainSpec,
            stage.method,
            ingredients,
            key,
            name=name,
            step="train",
            settings=stage,
            seed=seed,
            start=start,
            data=data,
            helpers=helpers,
            files=files,
            deepspeed=deepspeed,
            parents=list(dict.fromkeys([ref.id for ref in data.values()] + artifacts(start, *helpers.values()))),
            resources=stage.resources,
            wants_gpu=True,
            follows_parents=False,
        )
        self.models[name] = spec.trained
        self.plan.links[f"stages/{name}"] = spec.id

    def _reward(self, reward: Any, files: dict[str, str], *key: str | int) -> Any:
        """What a reward's names and paths point to. Adds the files that it is made of to `files`."""
        if isinstance(reward, ModelReward):
            return identity(self._model(reward.model))
        if not isinstance(reward, Unhashable):
            return None
        with self._at(*key):
            paths = [function_file(reward.function)] if isinstance(reward, FunctionReward) else []
            hashes = {str(path): self.sources.hash(path) for path in [*paths, *map(Path, reward.depends)]}
        files |= hashes
        if isinstance(reward, ServerReward):
            return [None if reward.version else reward.url, *hashes.values()]
        return [reward.function.rpartition(":")[2], *hashes.values()]  # type: ignore[attr-defined]

    def _task(self, section: str, name: str, task: Task) -> None:
        key = (section, name)
        if isinstance(task, MultipleChoice):
            data = self._prepare(name, task, *key)
        elif isinstance(task, Gsm8k) and task.data is None:
            # A folder or a Hub dataset has splits, and the default one is for training.
            splits = {} if format_of(Path(task.path)) else {"split": "test"}
            on_hub = splits | ({"subset": "main"} if splits and not Path(task.path).exists() else {})
            data = self._prepare(name, Data(path=task.path, template="gsm8k", **on_hub), *key)
        else:
            data = self.data[task.data]  # type: ignore[attr-defined]
        if hasattr(task, "path"):
            task = task.model_copy(update={"path": without_secrets(task.path)})
        sampled = isinstance(task, Generative) and task.temperature > 0
        own_seed = getattr(task, "seed", None)
        seed = self.config.seed if own_seed is None else own_seed
        one_process = {"processes": 1} if getattr(task, "backend", None) == "vllm" else {}
        ids = []
        for model in map(self._plain, self.config.models_of(task)):
            spec = self._add(
                TaskSpec,
                section,
                {"settings": task, "seed": seed if sampled else None, "model": identity(model), "data": data.id},
                key,
                name=f"{name}_{model.name}",
                step="infer" if isinstance(task, Inference) else "evaluate",
                settings=task,
                seed=seed,
                model=model,
                data=data,
                parents=[data.id, *artifacts(model)],
                resources=task.resources.model_copy(update=one_process),
                wants_gpu=True,
            )
            self.plan.links[f"{section}/{name}/{model.name}"] = spec.id
            ids.append(spec.id)
        self._name(name, ids, self.document.locate(*key))
        if section == "evaluation":
            self._overlap(name, task, data)

    def _overlap(self, name: str, task: Any, data: DataRef) -> None:
        names = {dataset for model in self.config.models_of(task) for dataset in self.config.trained_on(model)}
        trained_on = dict(sorted({self.data[dataset].id: self.data[dataset] for dataset in names}.items()))
        if trained_on:
            self.plan.links[f"overlap/{name}"] = self._add(
                OverlapSpec,
                "overlap",
                {"data": data.id, "split": task.split, "limit": task.limit, "trained_on": list(trained_on)},
                ("evaluation", name),
                name=f"overlap_{name}",
                step="overlap",
                settings=task,
                data=data,
                trained_on=list(trained_on.values()),
                parents=list(dict.fromkeys([data.id, *trained_on])),
            ).id


def build_plan(config: Config, document: Document, site: Path | None = None, forced: set[str] | None = None) -> Plan:
    """`forced` holds the names that were given to `-R`, or `*` for all."""
    return Builder(config, document, site, forced or set()).build()
