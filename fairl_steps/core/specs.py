"""Job specs: everything that one job needs, written by the plan and read by the step."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from fairl_steps.core.settings.experiments import Best, Gate, Wandb
from fairl_steps.core.settings.methods import AnyStage
from fairl_steps.core.settings.resources import Resources
from fairl_steps.core.settings.rewards import RewardList
from fairl_steps.core.settings.services import Endpoint
from fairl_steps.core.settings.sources import Data, Dtype
from fairl_steps.core.settings.tasks import AnyEvaluation, Inference, LmEval, Mmlu, MultipleChoice


class Record(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True, defer_build=True)


class Pretrained(Record):
    """A model from the config, resolved to a folder on this machine."""

    path: str
    revision: str | None
    content: str
    folder: Path
    # Sizes and times of a local folder's files, as they were hashed.
    stamps: dict[str, list[int]] = {}
    dtype: Dtype
    chat_template: str | None
    template_variables: dict[str, bool | int | str] = {}
    trust_remote_code: bool

    @property
    def template(self) -> Any:
        """What the config changes about how the model reads a chat."""
        return [self.chat_template, self.template_variables] if self.template_variables else self.chat_template


class ModelRef(Record):
    """A pretrained model, or a stage trained from one."""

    name: str
    root: Pretrained
    stage: str | None = None
    # Which of the stage's snapshots, from 1; or None for its final weights.
    snapshot: int | None = None
    # The artifact that holds the stage as plain weights, for jobs that need those.
    merged: str | None = None
    added_tokens: list[str] = []
    pad_token: str | None = None
    # Whether it, or a stage before it, was trained on quantised weights.
    quantized: bool = False


class EndpointRef(Record):
    name: str
    settings: Endpoint


class DataRef(Record):
    name: str
    id: str
    settings: Data


class Source(Record):
    """Where data is read from: files with their hashes, a Hub commit, or other jobs' responses."""

    kind: Literal["files", "saved", "hub", "responses"]
    path: str
    files: dict[str, str] = {}
    revision: str | None = None
    # Files of a folder that are of another split, or in no known format.
    skipped: list[str] = []
    # The artifacts that hold responses, by the model that gave them; the job's settings, and its prompts.
    artifacts: dict[str, str] = {}
    inference: Inference | None = None
    prompts: DataRef | None = None


class Spec(Record):
    name: str
    step: str
    id: str
    version: int
    # Where in the config the job comes from, as messages name it.
    where: str
    store: Path
    scratch: Path
    parents: list[str] = []
    resources: Resources = Resources()
    wants_gpu: bool = False
    # The reward models and critics that it loads, and the hashes of the files that its rewards are made of.
    helpers: dict[str, ModelRef] = {}
    files: dict[str, str] = {}
    site: Path | None = None
    # An artifact that was finished before this time is built again (`-R`).
    rebuild_before: float = 0
    # Whether an artifact is built again once its parents' outputs differ from those it was made from.
    follows_parents: bool = True

    def models(self) -> list[ModelRef]:
        """Every model that the job reads."""
        named = [getattr(self, name, None) for name in ("start", "model")]
        return [model for model in [*named, *self.helpers.values()] if isinstance(model, ModelRef)]

    @property
    def work(self) -> Path:
        """Survives failures, so that the next attempt goes on from it."""
        return self.scratch / self.id

    @property
    def progress_file(self) -> Path:
        """Changes whenever the job has saved more of its work."""
        return self.work / "progress.json"

    @property
    def failure_file(self) -> Path:
        """Says why the last attempt failed, until the next one starts."""
        return self.work / "failure.json"

    @property
    def output(self) -> Path:
        """Becomes the artifact."""
        return self.work / "output"


class FetchSpec(Spec):
    model: Pretrained


class PrepareSpec(Spec):
    settings: Data | Mmlu | MultipleChoice | LmEval
    source: Source
    seed: int


class TrainSpec(Spec):
    settings: AnyStage
    seed: int
    start: ModelRef
    data: dict[str, DataRef]
    deepspeed: dict | None = None
    tensorboard: Path | None = None
    wandb: Wandb | None = None

    @property
    def trained(self) -> ModelRef:
        """The model that this stage makes."""
        return self.start.model_copy(
            update={
                "name": self.name,
                "stage": self.id,
                "merged": None,
                "added_tokens": self.start.added_tokens + getattr(self.settings, "add_tokens", []),
                "pad_token": getattr(self.settings, "pad_token", None) or self.start.pad_token,
                "quantized": self.start.quantized or bool(self.settings.quantize),
            }
        )


class MergeSpec(Spec):
    model: ModelRef


class TaskSpec(Spec):
    settings: AnyEvaluation | Inference
    seed: int
    model: ModelRef | EndpointRef
    data: DataRef
    # For a task that scores an inference job's responses, that job's artifact.
    responses: str | None = None

    @property
    def weights(self) -> ModelRef:
        """The model, in a job that the settings let no endpoint do."""
        assert isinstance(self.model, ModelRef)
        return self.model


class ScoreSpec(Spec):
    """Rewards for an inference job's responses."""

    rewards: RewardList
    inference: Inference
    responses: str
    data: DataRef


class ChoiceSpec(Spec):
    settings: Best
    # Their names, by artifact.
    candidates: dict[str, str]


class OverlapSpec(Spec):
    settings: AnyEvaluation
    data: DataRef
    trained_on: list[DataRef]


class PreflightSpec(Spec):
    stages: list[TrainSpec] = []
    tasks: list[TaskSpec] = []
    scorings: list[ScoreSpec] = []
    # The datasets that do not exist yet, since other jobs' responses will make them.
    later: list[str] = []


class Node(Record):
    """One box of the graph: a job, or the jobs of one sweep or task."""

    ids: list[str]
    needs: list[str]


class ModelNote(Record):
    """Where a model stands in its experiment."""

    # The stage that a `best` name stands for.
    alias_of: str | None = None
    parent: str | None = None
    sweep: str | None = None
    values: dict[str, Any] = {}
    snapshot_of: tuple[str, int] | None = None


class ReportSpec(Spec):
    folder: str
    links: dict[str, str]
    notes: dict[str, ModelNote]
    graph: dict[str, Node]
    gates: dict[str, Gate]


SPECS: dict[str, type[Spec]] = {
    "fetch": FetchSpec,
    "prepare": PrepareSpec,
    "preflight": PreflightSpec,
    "overlap": OverlapSpec,
    "train": TrainSpec,
    "merge": MergeSpec,
    "infer": TaskSpec,
    "evaluate": TaskSpec,
    "score": ScoreSpec,
    "choose": ChoiceSpec,
    "report": ReportSpec,
    "gate": Spec,
}
