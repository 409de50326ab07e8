"""The jobs that put finished models to work: inference and evaluation."""

from pathlib import Path
from typing import Any

from fairl_steps.errors import UserError
from fairl_steps.plan.assembly import identity
from fairl_steps.plan.datasets import DataJobs
from fairl_steps.plan.downloads import without_secrets
from fairl_steps.settings.formats import format_of
from fairl_steps.settings.sources import Data
from fairl_steps.settings.specs import DataRef, EndpointRef, OverlapSpec, TaskSpec
from fairl_steps.settings.tasks import Gsm8k, LmEval, MultipleChoice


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
        seed = self.config.seed if getattr(task, "seed", None) is None else task.seed
        seeded = getattr(task, "temperature", 0) > 0 or isinstance(task, LmEval)
        uses_vllm = getattr(task, "backend", None) == "vllm"
        one_process = {"processes": 1} if uses_vllm or isinstance(task, LmEval) else {}
        rewards, files = self.rewards(getattr(task, "rewards", []), *key)
        helpers = {helper: self.plain(helper) for helper in task.helpers()}
        ingredients = {"settings": task, "seed": seed if seeded else None, "data": data.id, "rewards": rewards}

        models = []
        for model in self.config.models_of(task):
            for snapshot in self.snapshots(model) if getattr(task, "curve", False) else []:
                # A merge of every snapshot would fill the disk, so they run as adapters wherever that works.
                needs_merge = uses_vllm or self.model(snapshot).quantized
                models.append(self.plain(snapshot) if needs_merge else self.model(snapshot))
            models.append(self.plain(model))
        for model in models:
            remote = isinstance(model, EndpointRef)
            if remote and getattr(task, "shots", None) is not None and not task.chat:
                fix = "Set `chat: true`, so that every model is asked alike."
                raise UserError(f"{self.document.locate(*key)}: {model.name} is an endpoint, which takes chats. {fix}")
            spec = self.add(
                TaskSpec,
                section,
                ingredients | {"model": identity(model)},
                key,
                name,
                name=f"{name}_{model.name}",
                step="infer" if section == "inference" else "evaluate",
                settings=task,
                seed=seed,
                model=model,
                data=data,
                helpers=helpers,
                files=files,
                parents=[data.id],
                wants_gpu=bool(helpers) or not remote,
                **({} if remote else {"resources": task.resources.model_copy(update=one_process)}),
            )
            self.plan.jobs[spec.id].on_submit_host = not spec.wants_gpu  # Compute nodes may not reach the endpoint.
            self.plan.links[f"{section}/{name}/{model.name}"] = spec.id
        self.name(name, [self.plan.links[f"{section}/{name}/{model.name}"] for model in models], *key)
        if section == "evaluation" and not isinstance(task, LmEval):
            self._overlap(name, task, data)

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
