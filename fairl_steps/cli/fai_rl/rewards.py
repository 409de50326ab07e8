"""FAI-RL's rewards in terms of fairl's."""

import re
from typing import Any
from urllib.parse import urlsplit

from fairl_steps.cli.fai_rl.pipeline import Pipeline, lean
from fairl_steps.cli.fai_rl.recipe import Recipe
from fairl_steps.core.settings.rewards import ServerReward
from fairl_steps.core.settings.services import looks_secret

TAGS_PROMPT = """Think inside <reasoning> tags, then give only the result inside <answer> tags. For "What is 3 + 4?":
<reasoning>
Adding 4 to 3 makes 7.
</reasoning>
<answer>7</answer>"""
LAST_ANSWER_IS_DIGITS = r"(?s)<answer>\s*\d+\s*</answer>(?!.*<answer>.*</answer>)"


def _built_in(think: str) -> dict[str, dict[str, Any]]:
    return {
        "exact_match_reward_func": {"name": "math", "tagged": True, "weight": 2},
        "digit_reward_func": {"name": "regex", "pattern": LAST_ANSWER_IS_DIGITS, "weight": 0.5, "label": "digits"},
        "structured_xml_reward_func": {"name": "tag_count", "think": think, "weight": 0.5},
    }


def has_own_reward(recipe: Recipe) -> bool:
    return bool(recipe.sections.reward_api or recipe.sections.local_reward_function)


def _without_secrets(recipe: Recipe, pipeline: Pipeline, key: str, every: bool = False) -> dict[str, Any]:
    def hidden(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: hidden(inner, item) for inner, item in value.items()}
        if isinstance(value, list):
            return [hidden(name, item) for item in value]
        if not (isinstance(value, str) and looks_secret("secret" if every else name, value)):
            return value
        return pipeline.secret(recipe, f"{key}.{name}", value, "REWARD_" + re.sub(r"\W", "_", name).upper())

    return dict(hidden("", recipe[key] or {}))


def rewards_of(recipe: Recipe, pipeline: Pipeline) -> list[dict[str, Any]]:
    if recipe.sections.reward_api and recipe.sections.local_reward_function:
        raise recipe.error("reward_api", "the recipe also has a `local_reward_function`. Keep one of the two.")
    if function := recipe["local_reward_function.function"]:
        module, _, name = function.rpartition(":")
        if module.startswith("trainers.rewards") and name in _built_in(""):
            return [_built_in("think")[name]]
        kwargs = _without_secrets(recipe, pipeline, "local_reward_function.kwargs")
        return [{"function": function} | ({"kwargs": kwargs} if kwargs else {})]
    if recipe.sections.reward_api is None:
        if recipe.release == "0.2":
            recipe.remark(
                "reward_api", "is absent, so 0.1's three rewards apply, with the prompt that asks for their tags."
            )
        return list(_built_in("reasoning").values())
    address = urlsplit(recipe["reward_api.endpoint"])
    if (
        recipe["reward_api.headers"]
        and address.scheme != "https"
        and address.hostname not in ("localhost", "127.0.0.1")
    ):
        raise recipe.error("reward_api.headers", "would cross the network unencrypted. Use an https endpoint.")
    recipe.accept("reward_api.verify_ssl", True)
    names = {"response_field": "response_field", "timeout": "timeout_seconds", "retries": "max_retries"}
    server = {
        "url": pipeline.address(recipe, "reward_api.endpoint", "REWARD_URL"),
        "headers": _without_secrets(recipe, pipeline, "reward_api.headers", every=True),
        "extra_body": _without_secrets(recipe, pipeline, "reward_api.extra_body"),
        **{ours: recipe[f"reward_api.{key}"] for ours, key in (names | {"backoff": "retry_backoff_seconds"}).items()},
    }
    return [lean(server | ({"response_field": None} if server["response_field"] == "rewards" else {}), ServerReward)]
