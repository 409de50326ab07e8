"""Job specs: everything that one job needs, written by the plan and read by the step."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from fairl_steps.settings.methods import AnyStage
from fairl_steps.settings.resources import Resources
from fairl_steps.settings.sources import Data, Dtype
from fairl_steps.settings.tasks import AnyEvaluation, Inference, Mmlu, MultipleChoice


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
    trust_remote_code: bool


class ModelRef(Record):
    """A pretrained model, or a stage trained from one."""

    name: str
    root: Pretrained
    stage: str | None = None
    # The artifact that holds the stage as plain weights, for jobs that need those.
    merged: str | None = None
    added_tokens: list[str] = []
    pad_token: str | None = None
    # Whether it, or a stage before it, was trained on quantised weights.
    quantized: bool = False


class DataRef(Record):
    name: str
    id: str
    settings: Data


class Source(Record):
    """Where data is read from: files with their hashes, or a Hub commit."""

    kind: Literal["files", "saved", "hub"]
    path: str
    files: dict[str, str] = {}
    revision: str | None = None
    # Files of a folder that are of another split, or in no known format.
    skipped: list[str] = []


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
    site: Path | None = None
    # An artifact that was finished before this time is built again (`-R`).
    rebuild_before: float = 0
    # Whether an artifact is built again once its parents' outputs differ from those it was made from.
    follows_parents: bool = True

    @property
    def work(self) -> Path:
        """Survives failures, so that the next attempt goes on from it."""
        return self.scratch / self.id

    @property
    def progress_file(self) -> Path:
        """Changes whenever the job has saved more of its work."""
        return self.work / "progress.json"

    @property
    def output(self) -> Path:
        """Becomes the artifact."""
        return self.work / "output"


class FetchSpec(Spec):
    model: Pretrained


class PrepareSpec(Spec):
    settings: Data | Mmlu | MultipleChoice
    source: Source
    seed: int


class TrainSpec(Spec):
    settings: AnyStage
    seed: int
    start: ModelRef
    data: dict[str, DataRef]
    helpers: dict[str, ModelRef]
    # Hashes of the files that rewards are made of.
    files: dict[str, str] = {}
    deepspeed: dict | None = None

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
    model: ModelRef
    data: DataRef


class OverlapSpec(Spec):
    settings: AnyEvaluation
    data: DataRef
    trained_on: list[DataRef]


class PreflightSpec(Spec):
    stages: list[TrainSpec]
    tasks: list[TaskSpec]


SPECS: dict[str, type[Spec]] = {
    "fetch": FetchSpec,
    "prepare": PrepareSpec,
    "preflight": PreflightSpec,
    "overlap": OverlapSpec,
    "train": TrainSpec,
    "merge": MergeSpec,
    "infer": TaskSpec,
    "evaluate": TaskSpec,
}
