"""The jobs that make rows: from files and the Hub, or from an inference job's responses."""

from pathlib import Path
from typing import Any

from fairl_steps.core.errors import UserError
from fairl_steps.core.plan.downloads import without_secrets
from fairl_steps.core.plan.stages import ModelJobs
from fairl_steps.core.settings.formats import MMLU_FILE, format_of
from fairl_steps.core.settings.rewards import reward_models
from fairl_steps.core.settings.sources import Data, Responses
from fairl_steps.core.settings.tasks import LmEval, MultipleChoice
from fairl_steps.core.specs import DataRef, PrepareSpec, ScoreSpec, Source


class DataJobs(ModelJobs):
    def dataset(self, name: str) -> None:
        settings = self.config.data[name]
        self.data[name] = self.rows(name, settings, "data", name)
        self.plan.links[f"data/{name}"] = self.data[name].id

    def _prepare(self, kind: str, ingredients: dict[str, Any], key: tuple[str, ...], **values: Any) -> str:
        name, source = f"prepare_{key[1]}", values["source"]
        values |= {"name": name, "step": "prepare", "seed": self.config.seed, "parents": [*source.artifacts.values()]}
        artifact = self.add(PrepareSpec, kind, ingredients | {"revision": source.revision}, key, name, **values).id
        self.plan.jobs[artifact].on_submit_host = source.kind == "hub"
        return artifact

    def rows(self, name: str, settings: Data, *key: str) -> DataRef:
        if settings.responses:
            source = self._responses(name, settings.responses, *key, "responses")
            assert source.prompts
            settings = settings.model_copy(update={"chat": settings.chat and source.prompts.settings.chat})
        else:
            with self.at(*key, "path"):
                source = self.sources.data(settings.path, settings.revision, settings.split)
                if settings.subset and source.kind != "hub":
                    raise UserError("`subset` has no effect on files. Remove it.")
            settings = settings.model_copy(update={"path": without_secrets(settings.path)})
        ingredients = {
            "settings": settings,
            "seed": self.config.seed if settings.validation else None,
            "files": [[format_of(Path(path)), content] for path, content in source.files.items()],
            "responses": list(source.artifacts.values()),
        }
        values = {"settings": settings, "source": source, "resources": settings.resources}
        return DataRef(name=name, id=self._prepare("data", ingredients, key, **values), settings=settings)

    def _responses(self, name: str, settings: Responses, *key: str) -> Source:
        """Scoring is a job of its own, so that choosing otherwise among the responses asks no reward again."""
        inference = self.config.inference[settings.of]
        prompts = self.data[inference.data]
        artifacts = {model: self.plan.links[f"inference/{settings.of}/{model}"] for model in inference.models or []}
        rewards, files = self.rewards(settings.rewards, *key)
        helpers = {helper: self.plain(helper) for helper in reward_models(settings.rewards)}
        for model, responses in artifacts.items() if settings.rewards else ():
            artifacts[model] = self.add(
                ScoreSpec,
                "scores",
                {"responses": responses, "settings": settings.rewards, "rewards": rewards},
                key,
                f"score_{name}",
                name=f"score_{name}_{model}",
                step="score",
                rewards=settings.rewards,
                inference=inference,
                responses=responses,
                data=prompts,
                helpers=helpers,
                files=files,
                parents=[responses, prompts.id],
                resources=settings.resources,
                wants_gpu=bool(helpers),
            ).id
        return Source(kind="responses", path=settings.of, artifacts=artifacts, inference=inference, prompts=prompts)

    def questions(self, name: str, settings: MultipleChoice, *key: str) -> DataRef:
        with self.at(*key, "path"):
            source = self.sources.data(settings.path, settings.revision, None, whole_folder=True)
        settings = settings.model_copy(update={"path": without_secrets(settings.path)})
        # In MMLU's layout, a file's name gives its subject and split.
        names = {path: Path(path).name if MMLU_FILE.fullmatch(Path(path).name) else None for path in source.files}
        ingredients = {
            "task": settings.task,
            "split": settings.split,
            "subjects": sorted(settings.subjects or []),
            "examples": source.kind != "files" and settings.task != "mmlu" and settings.shots > 0,
            "files": [[names[path], content] for path, content in source.files.items()],
        }
        artifact = self._prepare("questions", ingredients, key, settings=settings, source=source)
        return DataRef(name=name, id=artifact, settings=Data(path=settings.path))

    def harness_task(self, name: str, settings: LmEval, *key: str) -> DataRef:
        """lm-eval downloads a task's data by itself, so that happens on the submitting host."""
        with self.at(*key, "include_path"):
            files = self.sources.folder(settings.include_path) if settings.include_path else {}
        source = Source(kind="hub", path=settings.name, files=files)
        ingredients = {"task": settings.task, "name": settings.name, "files": list(files.values())}
        artifact = self._prepare("questions", ingredients, key, settings=settings, source=source)
        return DataRef(name=name, id=artifact, settings=Data(path=settings.name))
