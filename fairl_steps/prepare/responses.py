"""Makes rows of an inference job's responses: each one, each prompt's best, or its best and worst as a pair."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from fairl_steps.core.settings.sources import Responses
from fairl_steps.lib.data.messages import Message, before_reply, says_nothing
from fairl_steps.lib.data.readers import Rows
from fairl_steps.lib.data.replies import ParsedReply
from fairl_steps.lib.data.stored import ORIGIN, RAW, own_columns, task_rows
from fairl_steps.lib.data.values import Dropped, Row, RowCounts
from fairl_steps.prepare.jobs import PrepareSpec

# What a prompt's own row taught. The responses take its place.
REPLACED = ("completion", "chosen", "rejected", "messages", "text", "label")


def roles_of(settings: Responses) -> dict[Any, str]:
    return {
        role: role for role in ["prompt", *(["chosen", "rejected"] if settings.keep == "pairs" else ["completion"])]
    }


def _taught(response: Row) -> str | list[Message]:
    """A response in a form that any model's chat template can write."""
    reply = ParsedReply.from_line(response)
    return [reply.to_message()] if reply.has_own_markup else reply.with_think_tags


def _learnable(responses: list[Row], settings: Responses) -> Row:
    """The best of the responses that a model may be taught to give."""
    whole = [one for one in responses if one["finish_reason"] != "length" or settings.cut_off == "keep"]
    if not whole:
        raise Dropped("cut off at max_new_tokens")
    if not (spoken := [one for one in whole if not says_nothing(_taught(one))]):
        raise Dropped("empty response")
    best = max(spoken, key=lambda one: one["reward"]) if settings.rewards else spoken[0]
    if settings.min_reward is not None and best["reward"] < settings.min_reward:
        raise Dropped("reward below min_reward")
    return best


def _replies(responses: list[Row], settings: Responses) -> Row:
    best = _learnable(responses, settings)
    if settings.keep != "pairs":
        return {"completion": _taught(best)} | ({"reward": best["reward"]} if settings.rewards else {})
    worst = min((one for one in responses if not says_nothing(_taught(one))), key=lambda one: one["reward"])
    if best["reward"] - worst["reward"] <= settings.min_margin:
        raise Dropped("no response is worse than the best by more than min_margin")
    sides = {"chosen": best, "rejected": worst}
    rewards = {f"{side}_reward": one["reward"] for side, one in sides.items()}
    return {side: _taught(one) for side, one in sides.items()} | rewards


def _pooled(spec: PrepareSpec) -> Iterator[tuple[Row, list[Row]]]:
    """Each prompt's row, with every model's responses to it."""
    source = spec.source
    assert source.inference and source.prompts
    with ExitStack() as opened:
        paths = [spec.store / artifact / "responses.jsonl" for artifact in source.artifacts.values()]
        files = [opened.enter_context(path.open("rb")) for path in paths]
        for row in task_rows(spec.store, source.prompts, source.inference):
            yield row, [json.loads(line) for file in files for line in islice(file, source.inference.samples)]


def response_rows(spec: PrepareSpec, settings: Responses, tally: RowCounts) -> Rows:
    for row, responses in _pooled(spec):
        asked = before_reply(row["messages"]) if row.get("messages") else row.get("prompt") or row["text"]
        kept = {name: value for name, value in own_columns(row).items() if name not in REPLACED} | {"prompt": asked}
        kept |= {RAW: True} if row.get(RAW) or row.get("text") else {}
        place = f"responses to {row[ORIGIN]}"
        for group in [[one] for one in responses] if settings.keep == "all" else [responses]:
            try:
                replies = _replies(group, settings)
            except Dropped as reason:
                tally.rows_read += 1
                tally.drop(str(reason), place)
            else:
                yield place, kept | replies
