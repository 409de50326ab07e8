"""Inference jobs and evaluation tasks."""

from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from fairl_steps.core.settings.base import Names, Settings, Untracked, key, problem
from fairl_steps.core.settings.experiments import Gate
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.resources import Resources
from fairl_steps.core.settings.rewards import RewardList, reward_models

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

    def auxiliary_models(self) -> list[str]:
        """Every model that the job needs besides the one that it runs."""
        return []

    @property
    def only_generates(self) -> bool:
        """Whether it needs nothing of a model but text, which an endpoint can give too."""
        return False

    @model_validator(mode="after")
    def _only_sharded(self) -> Self:
        for name in ("strategy", "offload", "tensor_parallel", "context_parallel", "rollout_gpus"):
            if self.resources.changed(name):
                raise problem("is for training. This job is sharded by `gpus` and `processes`.", "resources", name)
        return self


class Evaluation(Task):
    """Keys of every evaluation."""

    # The function that scores a model, as `module:function`.
    implementation: ClassVar[str]
    # Whether its score is a share of questions.
    is_accuracy: ClassVar[bool] = True

    task: str
    gate: Annotated[Gate | None, Untracked] = key(None, "See [gate](#gate).")
    curve: Annotated[bool, Untracked] = key(False, "Also evaluate each stage's `snapshots`.")

    @model_validator(mode="after")
    def _gate_in_range(self) -> Self:
        for name in ("max_drop", "threshold"):
            limit = getattr(self.gate, name, None) or 0
            if self.is_accuracy and (limit > 1 or (limit == 1 and name == "max_drop")):
                raise problem(
                    f"found {limit:g}, but accuracy is a share. For {limit:g}%, write {limit / 100:g}.", "gate", name
                )
        return self


class OnRows(Task):
    """Keys of jobs that read a dataset."""

    data: Annotated[str, Untracked] = key(..., "A name under `data`.")
    split: Split | None = key(None, "Its rows to use. Default: all, but an evaluation takes `validation` if any.")


class Generative(OnRows, Sampling):
    """Keys of jobs that answer a dataset's prompts, besides [generation](#generation)."""

    synonyms: ClassVar = {"batch_size": "concurrency", "n": "samples", "num_return_sequences": "samples"}

    samples: int = key(1, "Replies per row.", ge=1)
    confidence: bool = key(False, "Add a column with the geometric mean of each response's token probabilities.")
    seed: Annotated[int | None, Untracked] = key(None, "Default: the config's `seed`.", ge=0, lt=2**32)

    @property
    def only_generates(self) -> bool:
        return True

    @model_validator(mode="after")
    def _sampled(self) -> Self:
        self.refuse(["samples", "seed"], self.temperature > 0, "unless `temperature` is above 0")
        if self.confidence and self.backend == "vllm":
            raise problem("needs `backend: builtin`.", "confidence")
        if self.backend == "vllm" and (self.resources.nodes > 1 or (self.resources.processes or 1) > 1):
            raise problem(
                "vLLM runs as one process over one node's `gpus`. Remove `nodes` and `processes`.", "resources"
            )
        return self


class Inference(Generative):
    """Write a model's responses to `responses.jsonl` and `responses.csv`."""


class ExactMatchTask(Generative, Evaluation):
    """Grade responses against each row's `answer`, or else its completion, as the `exact_match` reward does."""

    implementation = "fairl_steps.evaluate.graded:evaluate"

    task: Literal["exact_match"]
    ignore_case: bool = key(False, "Compare without regard to letter case.")


class Gsm8k(Generative, Evaluation):
    """Grade final answers as the `math` reward does."""

    implementation = "fairl_steps.evaluate.graded:evaluate"

    task: Literal["gsm8k"]
    data: Annotated[str | None, Untracked] = key(None, "A name under `data`, instead of `path`.")  # type: ignore[assignment]
    path: Annotated[str, Untracked] = key("openai/gsm8k", "GSM8K's test set: the Hub id or a file.")
    max_new_tokens: int = key(512, "Most tokens in a reply.", ge=1)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        self.refuse(["path"], self.data is None, "with `data`")
        return self


class Letter(Generative, Evaluation):
    """Grade the letter that a response gives against each row's `answer`: a letter up to J, or an index from 0."""

    implementation = "fairl_steps.evaluate.graded:evaluate"
    task: Literal["letter"]


class RewardTask(Generative, Evaluation):
    """The mean reward of a model's responses. The report adds its win rate against its parent and `base`."""

    implementation = "fairl_steps.evaluate.rewarded:evaluate"
    is_accuracy = False

    task: Literal["reward"]
    rewards: RewardList = key(..., "See [rewards](#rewards).", min_length=1)

    def auxiliary_models(self) -> list[str]:
        return reward_models(self.rewards)


class Loss(OnRows, Evaluation):
    """The mean loss per token on the replies or texts that SFT would train on."""

    implementation = "fairl_steps.evaluate.loss:evaluate"
    is_accuracy = False

    task: Literal["loss"]
    max_length: int = key(2048, "Most tokens in a row. A longer reply is cut, as in SFT.", ge=2)


class LmEval(Evaluation):
    """Any task of lm-evaluation-harness, run by lm-eval itself."""

    implementation = "fairl_steps.evaluate.harness:evaluate"
    is_accuracy = False
    synonyms: ClassVar = {"num_fewshot": "shots", "tasks": "name"}

    task: Literal["lm_eval"]
    name: str = key(..., "A task or a group, such as `hellaswag`.")
    metric: str | None = key(None, "The metric to compare by, such as `acc_norm`. Default: the task's first.")
    shots: int | None = key(None, "Solved examples before each question. Default: the task's.", ge=0)
    chat: bool = key(False, "Ask through the chat template.")
    include_path: Annotated[str | None, Untracked] = key(None, "A folder with tasks of your own, and their data.")
    batch_size: Annotated[int, Untracked] = key(8, "Requests in one forward pass.", ge=1)

    @model_validator(mode="after")
    def _runs_by_itself(self) -> Self:
        self.refuse(["share_prefixes", "micro_batch_tokens"], False, "on lm-eval, which makes its own batches")
        if self.resources.nodes > 1 or (self.resources.processes or 1) > 1:
            raise problem(
                "lm-eval runs as one process over one node's `gpus`. Remove `nodes` and `processes`.", "resources"
            )
        return self


class MultipleChoice(Evaluation):
    """Your own questions, scored as MMLU's are."""

    implementation = "fairl_steps.evaluate.multiple_choice:evaluate"
    synonyms: ClassVar = {"num_fewshot": "shots", "data": "path", "batch_size": "micro_batch_tokens"}

    task: Literal["multiple_choice"]
    path: Annotated[str, Untracked] = key(..., "A file of questions, a folder in MMLU's layout, or a Hub id.")
    revision: Annotated[str | None, Untracked] = key(None, "Hub branch, tag or commit. Pinned when first seen.")
    split: Literal["test", "validation"] = key("test", "The questions to score, in a folder or on the Hub.")
    subjects: Names | None = key(None, "Default: all.", min_length=1)
    shots: int = key(0, "Solved examples before each question, from the `dev` split.", ge=0, le=5)
    protocol: Literal["letters", "cloze", "generative"] = key(
        "letters", "Score each choice's letter, as lm-eval does; or its text, by length; or read a written answer."
    )
    chat: bool = key(False, "Ask through the chat template.")
    max_new_tokens: int = key(32, "Most tokens in a written answer, which is greedy.", ge=1)

    @property
    def only_generates(self) -> bool:
        return self.protocol == "generative"

    @model_validator(mode="after")
    def _writes(self) -> Self:
        self.refuse(["max_new_tokens"], self.only_generates, "unless `protocol` is generative")
        return self


class Mmlu(MultipleChoice):
    """MMLU, by subject, by category and overall."""

    task: Literal["mmlu"]  # type: ignore[assignment]
    path: Annotated[str, Untracked] = key("cais/mmlu", "A Hub id, or a folder in MMLU's original layout.")
    shots: int = key(5, "Solved examples before each question.", ge=0, le=5)


Evaluations = Mmlu | MultipleChoice | ExactMatchTask | Gsm8k | Letter | RewardTask | Loss | LmEval
AnyEvaluation = Annotated[Evaluations, Field(discriminator="task")]
EVALUATIONS: tuple[type[Evaluation], ...] = get_args(Evaluations)
