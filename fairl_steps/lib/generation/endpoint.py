"""A model behind an OpenAI-compatible chat API. Each reply is written down as it comes, so none is paid for twice."""

import json
import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from statistics import fmean
from typing import Any

from fairl_steps.core.errors import Failure, Interrupted, UserError
from fairl_steps.core.files import hash_value, json_line, read_whole_lines, write_json, write_jsonl
from fairl_steps.core.progress import Progress, say
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.services import Endpoint, expand
from fairl_steps.core.specs import Spec
from fairl_steps.lib.data.messages import UNTRAINED, Message, as_turns, before_reply, conversation, reasoning_of
from fairl_steps.lib.data.replies import ParsedReply
from fairl_steps.lib.data.stored import ORIGIN
from fairl_steps.lib.data.tool_calls import to_tool_call, with_arguments_as_text
from fairl_steps.lib.data.values import Row
from fairl_steps.lib.http import Client

# Sent only when they are set. OpenAI's own API has no more than `top_p`; vLLM and SGLang take them all.
OPTIONAL = {name: name for name in ("top_p", "top_k", "min_p", "repetition_penalty")} | {"min_new_tokens": "min_tokens"}


def _on_the_wire(message: Message) -> Message:
    calls = list(map(with_arguments_as_text, message.get("tool_calls", [])))
    spoken = {name: value for name, value in message.items() if name not in ("weight", UNTRAINED)}
    return spoken | ({"tool_calls": calls} if calls else {})


def _body(endpoint: Endpoint, settings: Sampling, row: Row) -> dict[str, Any]:
    turns = conversation(row) if row.get("prompt") or row.get("messages") else as_turns(row["text"], "user")
    return {
        "model": endpoint.model,
        "messages": list(map(_on_the_wire, before_reply(turns))),
        "tools": row.get("tools"),
        "max_tokens": settings.max_new_tokens,
        "temperature": settings.temperature,
        "logprobs": settings.wants_confidence or None,
        **{theirs: dict(settings)[ours] for ours, theirs in OPTIONAL.items() if settings.changed(ours)},
    }


def _parsed(message: Message, finished: bool) -> ParsedReply:
    """The server has mostly parsed it already. A call whose arguments are no JSON stays text."""
    reply = ParsedReply.from_text(message.get("content") or message.get("refusal") or "", finished)
    reply.reasoning = reasoning_of(message) or reply.reasoning
    try:
        reply.tool_calls = [to_tool_call(call, "reply") for call in message.get("tool_calls") or []]
    except UserError:
        reply.content += json.dumps(message["tool_calls"], ensure_ascii=False)
    return reply


def _read(reply: Any, confidence: bool) -> Row:
    try:
        choice = reply["choices"][0]
        message, reason = choice["message"], choice.get("finish_reason") or "stop"
        sample = _parsed(message, reason != "length").to_line() | {"finish_reason": reason}
        json_line(sample).encode()
        if message.get("tool_calls"):
            sample["tool_calls"] = message["tool_calls"]
        if confidence:
            tokens = (choice.get("logprobs") or {}).get("content")
            sample["confidence"] = math.exp(fmean(token["logprob"] for token in tokens)) if tokens else None
    except (LookupError, TypeError, AttributeError, UnicodeEncodeError):
        raise ValueError("answered with something other than a chat completion") from None
    return sample


def _earlier_replies(spec: Spec) -> dict[tuple[int, int], Row]:
    file = spec.work / "replies.jsonl"
    lines = read_whole_lines(file)
    write_jsonl(file, lines)
    return {(row, number): sample for row, number, sample in lines}


def ask(
    spec: Spec, endpoint: Endpoint, settings: Sampling, rows: list[Row], samples: int, job_seed: int
) -> list[list[Row]]:
    """For each row, its samples."""
    client = Client(
        endpoint,
        "endpoint",
        "Check its `url`, `model` and `api_key`, and that it takes this prompt and these settings.",
    )
    address, mark, query = client.url.partition("?")
    client.url = f"{address.rstrip('/').removesuffix('/chat/completions')}/chat/completions{mark}{query}"
    if endpoint.api_key:
        client.headers["Authorization"] = f"Bearer {expand(endpoint.api_key)}"
    replies, writing, stopping = _earlier_replies(spec), threading.Lock(), threading.Event()
    wanted = [(row, number) for row in range(len(rows)) for number in range(samples)]
    if replies:
        say(f"resuming after {len(replies)} replies")
    progress = Progress("reply", len(wanted), len(replies))

    def fetch(row: int, number: int) -> None:
        if stopping.is_set():
            return
        seed = int(hash_value([job_seed, row, number])[:7], 16) if settings.temperature else None
        body = _body(endpoint, settings, rows[row]) | {"seed": seed} | client.extra_body
        body = {name: value for name, value in body.items() if value is not None}
        try:
            sample = client.post(body, lambda reply: _read(reply, settings.wants_confidence))
        except Failure as failure:
            stopping.set()
            raise type(failure)(f"{rows[row].get(ORIGIN, f'question {row + 1}')}: {failure}") from None
        with writing, (spec.work / "replies.jsonl").open("a", encoding="utf-8") as file:
            file.write(json_line([row, number, sample]))
            replies[row, number] = sample
            write_json(spec.progress_file, len(replies))

    # Requests that are under way are paid for, so a job that is told to stop waits for them.
    earlier = signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    pool = ThreadPoolExecutor(endpoint.concurrency)
    try:
        for future in as_completed([pool.submit(fetch, *pair) for pair in wanted if pair not in replies]):
            future.result()
            progress.update(len(replies))
    finally:
        pool.shutdown(cancel_futures=True)
        signal.signal(signal.SIGTERM, earlier)
    if len(replies) < len(wanted):
        raise Interrupted(f"The job was told to stop, and has saved {len(replies)} of {len(wanted)} replies.")
    return [[replies[row, number] | {"sample": number} for number in range(samples)] for row in range(len(rows))]
