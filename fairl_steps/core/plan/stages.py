"""The jobs that make models: downloads, stages, choices among stages, and merges."""

from pathlib import Path
from typing import Any

from fairl_steps.core.files import read_json
from fairl_steps.core.plan.graph import Plan
from fairl_steps.core.plan.planner import Assembly, identity
from fairl_steps.core.plan.sources import Sources, function_file
from fairl_steps.core.settings.document import Document
from fairl_steps.core.settings.rewards import ExternalReward, FunctionReward, ModelReward, ServerReward
from fairl_steps.core.settings.services import Endpoint
from fairl_steps.core.specs import (
    ChoiceSpec,
    DataRef,
    EndpointRef,
    FetchSpec,
    MergeSpec,
    ModelNote,
    ModelRef,
    TrainSpec,
)
from fairl_steps.train.deepspeed_file import read_deepspeed


class ModelJobs(Assembly):
    def __init__(
        self, plan: Plan, document: Document, site: Path | None, forced: set[str], sources: Sources, chosen: set[str]
    ) -> None:
        super().__init__(plan, document, site, forced)
        self.sources, self.chosen = sources, chosen
        self.data: dict[str, DataRef] = {}
        self.families = {variant: family for family, variants in document.sweeps.items() for variant in variants}
        # The models that are plain weights only once they are merged.
        self.adapters: set[str] = set()

    def model(self, name: str) -> Any:
        """A `ModelRef`, unless the name is an endpoint's."""
        if name not in self.plan.models:
            settings, key = self.config.pretrained[name], ("model",) if name == "base" else ("models", name)
            if isinstance(settings, Endpoint):
                return self.plan.models.setdefault(name, EndpointRef(name=name, settings=settings))
            with self.at(*key):
                root = self.sources.model(settings)
            self.plan.models[name] = ModelRef(name=name, root=root)
            if root.revision:
                values: dict[str, Any] = {
                    "name": f"fetch_{name}",
                    "step": "fetch",
                    "store": self.plan.checks,
                    "model": root,
                }
                ingredients = {"folder": str(root.folder), "code": root.trust_remote_code}
                self.downloads[root.folder] = artifact = self.add(FetchSpec, "fetch", ingredients, key, **values).id
                self.plan.jobs[artifact].on_submit_host = True
        return self.plan.models[name]

    def plain(self, name: str) -> Any:
        """A model as plain weights: an adapter stage is merged first."""
        model = self.model(name)
        return model.model_copy(update={"merged": self.merge(name)}) if name in self.adapters else model

    def merge(self, name: str) -> str:
        model, note = self.model(name), self.plan.notes[name]
        stage = note.snapshot_of[0] if note.snapshot_of else name
        return self.add(
            MergeSpec,
            "merge",
            {"stage": identity(model)},
            ("best" if name in self.config.best else "stages", stage),
            f"merge_{self.families.get(stage, stage)}",
            name=f"merge_{name}",
            step="merge",
            model=model,
            resources=self.config.merge_resources,
        ).id

    def stage(self, name: str) -> None:
        key, stage, family = ("stages", name), self.config.stages[name], self.families.get(name)
        with self.at(*key, "resources", "deepspeed"):
            deepspeed = read_deepspeed(stage)
        stage = stage.model_copy(update={"learning_rate": stage.peak_learning_rate})
        start = self.model(stage.start) if stage.quantize else self.plain(stage.start)
        helpers = {helper: self.plain(helper) for helper in stage.auxiliary_models()}
        data = {dataset: self.data[dataset] for dataset in stage.datasets()}
        seed = self.config.seed if stage.seed is None else stage.seed
        rewards, files = self.rewards(getattr(stage, "rewards", []), *key)
        critic = getattr(stage, "critic", None)
        ingredients = {
            "settings": stage,
            "seed": seed,
            "start": identity(start),
            "data": [self.data[dataset].id for dataset in stage.datasets()],
            "micro_batch_size": stage.fixed_micro_batch if stage.couples_rows else None,
            "eval_steps": stage.eval_steps if stage.early_stopping else None,
            "rewards": rewards,
            "critic": identity(helpers[critic]) if critic in helpers else critic,
        }
        wandb = self.config.wandb
        spec = self.add(
            TrainSpec,
            stage.method,
            ingredients,
            key,
            family or name,
            name=name,
            step="train",
            settings=stage,
            seed=seed,
            start=start,
            data=data,
            helpers=helpers,
            files=files,
            deepspeed=deepspeed,
            tensorboard=self.plan.folder / "tensorboard" / name if self.config.tensorboard else None,
            wandb=wandb and wandb.model_copy(update={"name": wandb.name or self.config.name}),
            parents=[ref.id for ref in data.values()],
            resources=stage.resources,
            wants_gpu=True,
            follows_parents=False,
        )
        values = self.document.sweeps[family][name] if family else {}
        self._register(spec.trained, ModelNote(parent=stage.start, sweep=family, values=values), bool(stage.lora))
        self.plan.links[f"stages/{name}"] = spec.id

    def _register(self, model: ModelRef, note: ModelNote, adapter: bool) -> None:
        self.plan.models[model.name], self.plan.notes[model.name] = model, note
        if adapter:
            self.adapters.add(model.name)

    def snapshots(self, name: str) -> list[str]:
        """The names of a stage's snapshots, which become usable as models."""
        count = self.config.stages[name].curve_points if name in self.config.stages else 0
        names = [f"{name}_snapshot-{number}" for number in range(1, count + 1)]
        for number, own in enumerate(names, 1):
            model = self.model(name).model_copy(update={"name": own, "snapshot": number})
            self._register(model, ModelNote(snapshot_of=(name, number)), name in self.adapters)
        return names

    def best(self, name: str) -> None:
        settings, store = self.config.best[name], self.plan.store
        candidates = {self.model(stage).stage: stage for stage in reversed(settings.of)}
        values = {"name": name, "step": "choose", "settings": settings, "candidates": candidates}
        ingredients = {"by": settings.by, "goal": settings.goal, "candidates": sorted(candidates)}
        spec = self.add(ChoiceSpec, "choice", ingredients, ("best", name), name, parents=list(candidates), **values)
        self.plan.links[f"best/{name}"] = spec.id
        self.plan.jobs[spec.id].on_submit_host = True

        made = store.manifest(spec.id)
        holds = made and spec.id not in self.rebuilt and not store.parents_changed(made)
        if name in self.chosen or (holds and all(map(store.manifest, candidates))):
            winner = candidates[read_json(store.root / spec.id / "choice.json")["id"]]
            note = ModelNote(alias_of=winner, parent=self.plan.notes[winner].parent)
            self._register(self.model(winner).model_copy(update={"name": name}), note, winner in self.adapters)
            self.merge(name)  # The plan that held its place has this job, so it has to be here too.
        else:
            stand_in = self.model(settings.of[0]).model_copy(update={"name": name, "stage": spec.id})
            self._register(stand_in, ModelNote(), adapter=True)

    def rewards(self, rewards: list[Any], *key: str) -> tuple[list[Any], dict[str, str]]:
        """What each reward's names and paths point to, and the hashes of the files that the rewards are made of."""
        meanings: list[Any] = []
        files: dict[str, str] = {}
        for number, reward in enumerate(rewards):
            if not isinstance(reward, ExternalReward):
                meanings.append(identity(self.model(reward.model)) if isinstance(reward, ModelReward) else None)
                continue
            with self.at(*key, "rewards", number):
                paths = [function_file(reward.function)] if isinstance(reward, FunctionReward) else []
                hashes = {str(path): self.sources.hash(path) for path in [*paths, *map(Path, reward.depends)]}
            files |= hashes
            own = reward.address if isinstance(reward, ServerReward) else reward.function.rpartition(":")[2]  # type: ignore[attr-defined]
            meanings.append([own, *hashes.values()])
        return meanings, files
