"""Inference jobs and evaluation tasks."""

from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from fairl_steps.settings.base import Names, Settings, Untracked, key, problem
from fairl_steps.settings.generation import Sampling
from fairl_steps.settings.resources import Resources

Split = Literal["all", "train", "validation"]


class Task(Settings):
    """Keys of every inference job and evaluation."""

    models: Annotated[Names | None, Untracked] = key(
        None, "Default: `base` and every stage that makes a language model.", min_length=1
    )
    limit: int | None = key(None, "Use only the first N rows; for multiple choice, the first N of each subject.", ge=1)
    attention: Annotated[str | None, Untracked] = key(None, "`sdpa`, `eager` or a flash attention implementation.")
    share_prefixes: Annotated[bool, Untracked] = key(True, "Compute the tokens that rows share once.")
    micro_batch_tokens: Annotated[int | None, Untracked] = key(
        None, "Most prompt tokens per forward pass. Default: 16384 on a GPU, 4096 on a CPU.", ge=1
    )
    resources: Annotated[Resources, Untracked] = key(Resources(), "See [resources](#resources).")

    @model_validator(mode="after")
    def _only_sharded(self) -> Self:
        for name in ("strategy", "offload", "tensor_parallel", "context_parallel", "rollout_gpus"):
            if self.resources.changed(name):
                raise problem("is for training. This job is sharded by `gpus` and `processes`.", "resources", name)
        return self


class Generative(Task, Sampling):
    """Keys of jobs that answer a dataset's prompts, besides [generation](#generation)."""

    synonyms: ClassVar = {"batch_size": "concurrency", "n": "samples", "num_return_sequences": "samples"}

    data: Annotated[str, Untracked] = key(..., "A name under `data`.")
    split: Split | None = key(None, "Its rows to use. Default: all, but an evaluation takes `validation` if any.")
    samples: int = key(1, "Replies per row.", ge=1)
    seed: Annotated[int | None, Untracked] = key(None, "Default: the config's `seed`.", ge=0, lt=2**32)

    @model_validator(mode="after")
    def _sampled(self) -> Self:
        self.refuse(["samples", "seed"], self.temperature > 0, "unless `temperature` is above 0")
        if self.backend == "vllm" and (self.resources.nodes > 1 or (self.resources.processes or 1) > 1):
            raise problem(
                "vLLM runs as one process over one node's `gpus`. Remove `nodes` and `processes`.", "resources"
            )
        return self


class Inference(Generative):
    """Write a model's responses to `responses.jsonl` and `responses.csv`."""


class ExactMatchTask(Generative):
    """Grade responses against each row's `answer`, or else its completion, as the `exact_match` reward does."""

    task: Literal["exact_match"]
    ignore_case: bool = key(False, "Compare without regard to letter case.")


class Gsm8k(Generative):
    """Grade final answers as the `math` reward does."""

    task: Literal["gsm8k"]
    data: Annotated[str | None, Untracked] = key(None, "A name under `data`, instead of `path`.")  # type: ignore[assignment]
    path: Annotated[str, Untracked] = key("openai/gsm8k", "GSM8K's test set: the Hub id or a file.")
    max_new_tokens: int = key(512, "Most tokens in a reply.", ge=1)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        self.refuse(["path"], self.data is None, "with `data`")
        return self


class MultipleChoice(Task):
    """Your own questions, scored as MMLU's are."""

    synonyms: ClassVar = {"num_fewshot": "shots", "data": "path", "batch_size": "micro_batch_tokens"}

    task: Literal["multiple_choice"]
    path: Annotated[str, Untracked] = key(..., "A file of questions, a folder in MMLU's layout, or a Hub id.")
    revision: Annotated[str | None, Untracked] = key(None, "Hub branch, tag or commit. Pinned when first seen.")
    split: Literal["test", "validation"] = key("test", "The questions to score, in a folder or on the Hub.")
    subjects: Names | None = key(None, "Default: all.", min_length=1)
    shots: int = key(0, "Solved examples before each question, from the `dev` split.", ge=0, le=5)
    protocol: Literal["letters", "cloze"] = key(
        "letters", "Score each choice's letter, as lm-eval does, or its text, divided by its length."
    )
    chat: bool = key(False, "Ask through the chat template.")


class Mmlu(MultipleChoice):
    """MMLU, by subject, by category and overall."""

    task: Literal["mmlu"]  # type: ignore[assignment]
    path: Annotated[str, Untracked] = key("cais/mmlu", "A Hub id, or a folder in MMLU's original layout.")
    shots: int = key(5, "Solved examples before each question.", ge=0, le=5)


Evaluations = Mmlu | MultipleChoice | ExactMatchTask | Gsm8k
AnyEvaluation = Annotated[Evaluations, Field(discriminator="task")]
EVALUATIONS: tuple[type[Task], ...] = get_args(Evaluations)
