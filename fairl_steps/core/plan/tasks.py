"""The jobs that put finished models to work: inference and evaluation."""

from pathlib import Path
from typing import Any

from fairl_steps.core.errors import UserError
from fairl_steps.core.plan.datasets import DataJobs
from fairl_steps.core.plan.downloads import without_secrets
from fairl_steps.core.plan.planner import identity
from fairl_steps.core.settings.formats import format_of
from fairl_steps.core.settings.resources import Resources
from fairl_steps.core.settings.sources import Data
from fairl_steps.core.settings.tasks import Gsm8k, Inference, LmEval, MultipleChoice, RewardTask
from fairl_steps.core.specs import DataRef, EndpointRef, ModelRef, OverlapSpec, TaskSpec


class TaskJobs(DataJobs):
    def _task_data(self, name: str, task: Any, *key: str) -> DataRef:
        if isinstance(task, MultipleChoice):
            return self.questions(name, task, *key)
        if isinstance(task, LmEval):
            return self.harness_task(name, task, *key)
        if isinstance(task, Gsm8k) and task.data is None:
            # A folder or a Hub dataset has splits, and the default one is for training.
            splits = {} if format_of(Path(task.path)) else {"split": "test"}
            on_hub = splits | ({"subset": "main"} if splits and not Path(task.path).exists() else {})
            return self.rows(name, Data(path=task.path, template="gsm8k", **on_hub), *key)
        return self.data[task.data]

    def task(self, section: str, name: str) -> None:
        key, task = (section, name), getattr(self.config, section)[name]
        data = self._task_data(name, task, *key)
        if hasattr(task, "path"):
            task = task.model_copy(update={"path": without_secrets(task.path)})
        models = []
        for model in self.config.models_of(task):
            for snapshot in self.snapshots(model) if getattr(task, "curve", False) else []:
                # A merge of every snapshot would fill the disk, so they run as adapters wherever that works.
                needs_merge = getattr(task, "backend", None) == "vllm" or self.model(snapshot).quantized
                models.append(self.plain(snapshot) if needs_merge else self.model(snapshot))
            models.append(self.plain(model))
        for model in models:
            if isinstance(model, EndpointRef) and isinstance(task, MultipleChoice) and not task.chat:
                fix = "Set `chat: true`, so that every model is asked alike."
                raise UserError(f"{self.document.locate(*key)}: {model.name} is an endpoint, which takes chats. {fix}")
            make = self._rewarded if isinstance(task, RewardTask) else self._run
            self.plan.links[f"{section}/{name}/{model.name}"] = make(f"{name}_{model.name}", task, model, data, *key)
        self.name(name, [self.plan.links[f"{section}/{name}/{model.name}"] for model in models], *key)
        if section == "evaluation" and not isinstance(task, LmEval):
            self._overlap(name, task, data)

    def _run(self, name: str, task: Any, model: ModelRef | EndpointRef, data: DataRef, *key: str) -> str:
        """The job that runs one model."""
        seed = self.config.seed if getattr(task, "seed", None) is None else task.seed
        seeded = getattr(task, "temperature", 0) > 0 or isinstance(task, LmEval)
        one_process = getattr(task, "backend", None) == "vllm" or isinstance(task, LmEval)
        resources = task.resources.model_copy(update={"processes": 1} if one_process else {})
        remote, infers = isinstance(model, EndpointRef), isinstance(task, Inference)
        spec = self.add(
            TaskSpec,
            "inference" if infers else "evaluation",
            {"settings": task, "seed": seed if seeded else None, "data": data.id, "model": identity(model)},
            key,
            key[1],
            name=name,
            step="infer" if infers else "evaluate",
            settings=task,
            seed=seed,
            model=model,
            data=data,
            parents=[data.id],
            resources=Resources() if remote else resources,
            wants_gpu=not remote,
        )
        self.plan.jobs[spec.id].on_submit_host = remote  # Compute nodes may not reach the endpoint.
        return spec.id

    def _rewarded(self, name: str, task: Any, model: ModelRef | EndpointRef, data: DataRef, *key: str) -> str:
        """Two jobs, so that a change to the rewards asks the model nothing again."""
        split = task.split or ("validation" if data.settings.validation else None)
        inference = Inference(**{name: getattr(task, name) for name in Inference.model_fields} | {"split": split})
        responses = self._run(f"{name}_responses", inference, model, data, *key)
        rewards, files = self.rewards(task.rewards, *key)
        helpers = {helper: self.plain(helper) for helper in task.auxiliary_models()}
        return self.add(
            TaskSpec,
            "evaluation",
            {"responses": responses, "settings": task.rewards, "rewards": rewards},
            key,
            key[1],
            name=name,
            step="evaluate",
            settings=task,
            seed=self.config.seed,
            model=model.model_copy(update={"merged": None}) if isinstance(model, ModelRef) else model,
            data=data,
            responses=responses,
            helpers=helpers,
            files=files,
            parents=[responses, data.id],
            resources=task.resources if helpers else Resources(),
            wants_gpu=bool(helpers),
        ).id

    def _overlap(self, name: str, task: Any, data: DataRef) -> None:
        names = {name for stage in self.config.ancestry(self.config.models_of(task)) for name in stage.datasets()}
        trained_on = dict(sorted({self.data[dataset].id: self.data[dataset] for dataset in names}.items()))
        if trained_on:
            self.plan.links[f"overlap/{name}"] = self.add(
                OverlapSpec,
                "overlap",
                {"data": data.id, "split": task.split, "limit": task.limit, "trained_on": list(trained_on)},
                ("evaluation", name),
                name=f"overlap_{name}",
                step="overlap",
                settings=task,
                data=data,
                trained_on=list(trained_on.values()),
                parents=[data.id, *trained_on],
            ).id
