"""Rewards. Each is written as a built-in's name, or as a mapping with `name`, `model`, `function` or `url`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Tag, field_validator, model_validator

from fairl_steps.core.errors import brief, suggest
from fairl_steps.core.settings.base import Names, Settings, Untracked, as_list, key, problem
from fairl_steps.core.settings.services import Service, Version, refuse_secrets


class Reward(Settings):
    """Keys of every reward."""

    kind: ClassVar[str]

    weight: float = key(1.0, "Its factor in the sum of rewards.")
    label: Annotated[str | None, Untracked] = key(None, "Its name in the metrics.")

    @property
    def title(self) -> str:
        return self.label or self.kind


class Math(Reward):
    """1 if the final answer equals the row's `answer` as mathematics."""

    kind = "math"
    name: Literal["math"]
    timeout: Annotated[float, Untracked] = key(5.0, "Seconds for one comparison; a slower one scores 0.", gt=0)
    tagged: bool = key(False, "Count only an answer block, and compare answers that are words as text.")


class Format(Reward):
    """1 if the completion is exactly a think block followed by an answer block."""

    kind = "format"
    name: Literal["format"]
    think: str = key("think", "Name of the first tag.")
    answer: str = key("answer", "Name of the second tag.")


class TagCount(Reward):
    """0.25 for each of the four tags that stands once, less 0.002 for each character after the answer block."""

    kind = "tag_count"
    name: Literal["tag_count"]
    think: str = key("think", "Name of the first tag. The second is `answer`.")


class ExactMatch(Reward):
    """1 if the completion, or its last answer block, equals the row's `answer`, apart from outer white space."""

    kind = "exact_match"
    name: Literal["exact_match"]
    ignore_case: bool = key(False, "Compare without regard to letter case.")


class Regex(Reward):
    """1 if the completion holds a match."""

    kind = "regex"
    name: Literal["regex"]
    pattern: str = key(..., "A Python regular expression.")

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise problem(f"is not a regular expression: {error}.") from None
        return pattern


class Length(Reward):
    """1 at the target length, falling to 0 as the completion misses it by `tolerance`."""

    kind = "length"
    name: Literal["length"]
    target: int = key(..., "The length to aim for.", ge=0)
    tolerance: int | None = key(None, "Default: the target.", ge=1)
    unit: Literal["characters", "words"] = key("characters", "What is counted.")


class KnightsKnaves(Reward):
    """1 if the last answer block gives every islander's role as the row's `answer` does."""

    kind = "knights_knaves"
    name: Literal["knights_knaves"]


class ModelReward(Reward):
    """A reward model's score of the prompt and completion, read with its own tokenizer."""

    kind = "model"
    model: Annotated[str, Untracked] = key(..., "A `reward` stage, or a name under `models`.")

    @property
    def title(self) -> str:
        return self.label or self.model


class ExternalReward(Reward):
    """Keys of rewards whose behaviour fairl cannot see all of."""

    version: Version = key(None, "Change it when the reward changes.")
    depends: Annotated[Names, Untracked] = key([], "Files whose content decides the reward.")


class FunctionReward(ExternalReward):
    """Your own `f(prompts, completions, **columns) -> list[float]`."""

    kind = "function"
    function: Annotated[str, Untracked] = key(..., "`file.py:name` or `module:name`.", pattern=r"^.+:\w+$")
    kwargs: dict[str, Any] = key({}, "Further arguments for it. Write secrets as `${NAME}`.")

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        refuse_secrets("kwargs", self.kwargs)
        return self

    @property
    def title(self) -> str:
        return self.label or self.function.rpartition(":")[2]


class ServerReward(Service, ExternalReward):
    """A reward server's score. It also takes the keys of [servers](#servers)."""

    kind = "url"
    protocol: Literal["fai-rl", "openrlhf", "paddlenlp"] = key("fai-rl", "The form of requests and replies.")
    response_field: str | None = key(None, "The reply's field that holds the rewards. Default: the protocol's.")
    batch_size: Annotated[int, Untracked] = key(32, "Completions per request.", ge=1)


Kinds = (
    Annotated[Math, Tag("math")]
    | Annotated[Format, Tag("format")]
    | Annotated[TagCount, Tag("tag_count")]
    | Annotated[ExactMatch, Tag("exact_match")]
    | Annotated[Regex, Tag("regex")]
    | Annotated[Length, Tag("length")]
    | Annotated[KnightsKnaves, Tag("knights_knaves")]
    | Annotated[ModelReward, Tag("model")]
    | Annotated[FunctionReward, Tag("function")]
    | Annotated[ServerReward, Tag("url")]
)
REWARDS: list[type[Reward]] = [get_args(kind)[0] for kind in get_args(Kinds)]
BUILT_IN = [reward.kind for reward in REWARDS if "name" in reward.model_fields]


def _kind(value: Any) -> str:
    if isinstance(value, Reward):
        return value.kind
    return next((kind for kind in ("model", "function", "url") if kind in value), value.get("name"))


def _expand(value: Any) -> Any:
    value = {"name": value} if isinstance(value, str) else value
    if not isinstance(value, dict | Reward) or _kind(value) is None:
        raise problem("a reward is a built-in's name, or a mapping with one of name, model, function and url.")
    if isinstance(value, dict) and "name" in value and _kind(value) != value["name"]:
        raise problem("is for built-in rewards. To name this one in the metrics, use `label`.", "name")
    if _kind(value) not in [reward.kind for reward in REWARDS]:
        raise problem(f"no built-in reward is called {brief(_kind(value))}. {suggest(str(_kind(value)), BUILT_IN)}")
    return value


AnyReward = Annotated[Kinds, Discriminator(_kind), BeforeValidator(_expand)]
RewardList = Annotated[list[AnyReward], as_list]


def reward_models(rewards: list[Any]) -> list[str]:
    return [reward.model for reward in rewards if isinstance(reward, ModelReward)]
