"""How text is generated, in rollouts, inference and evaluation alike."""

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from fairl_steps.core.settings.base import Settings, Untracked, key, problem


class Sampling(Settings):
    """Keys of everything that generates text. A model's own generation settings never apply."""

    max_new_tokens: int = key(256, "Most tokens in a reply.", ge=1)
    min_new_tokens: int = key(0, "Tokens before a reply may end.", ge=0)
    temperature: float = key(0.0, "0 is greedy.", ge=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    top_k: int = key(0, "Sample from this many likeliest tokens; 0 is all.", ge=0)
    min_p: float = key(0.0, "Leave out tokens less likely than this share of the likeliest.", ge=0, le=1)
    repetition_penalty: float = key(1.0, "Above 1, discourages tokens that the prompt or reply holds.", gt=0)
    backend: Literal["builtin", "vllm"] = key("builtin", "What generates: the shared-prefix sampler, or vLLM.")
    concurrency: Annotated[int, Untracked] = key(64, "Replies generated at once on a device.", ge=1)

    @property
    def wants_confidence(self) -> bool:
        return False

    @property
    def stop_strings(self) -> list[str]:
        return []

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        return None

    @model_validator(mode="after")
    def _sampling_consistent(self) -> Self:
        self.refuse(["top_p", "top_k", "min_p"], self.temperature > 0, "unless `temperature` is above 0")
        self.refuse(["concurrency"], self.backend == "builtin", "with vLLM, which schedules by itself")
        if self.min_new_tokens > self.max_new_tokens:
            raise problem(f"is above max_new_tokens ({self.max_new_tokens}).", "min_new_tokens")
        return self
