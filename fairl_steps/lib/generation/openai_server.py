"""An OpenAI-compatible port, from `transformers serve`. fairl adds the key, and how the model's replies are parsed."""

import contextlib
import re
import secrets
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from transformers import GenerationConfig, PreTrainedModel
from transformers.cli.serve import Serve
from transformers.cli.serving import server

from fairl_steps.core.progress import warn
from fairl_steps.core.specs import ModelRef
from fairl_steps.lib.data.chat import Chat
from fairl_steps.lib.data.chat_template import QUESTION
from fairl_steps.lib.data.reply_parser import ReplyParser
from fairl_steps.lib.models.saving import save_tokenizer
from fairl_steps.lib.models.shards import write_shards
from fairl_steps.lib.models.whole_weights import whole_weights


def response_template(chat: Chat) -> dict[str, Any]:
    """The reply's markup as fairl has found it in the chat template, in Transformers' terms."""
    parser, asked = ReplyParser(chat), chat.render([QUESTION], ask=True)
    thinking, ends = parser.thinking, "|".join(re.escape(chat.decode([stop])) for stop in chat.stops)
    cue = asked.partition(QUESTION["content"])[2].partition(thinking.opens)[0]
    fields: dict[str, Any] = {
        "reasoning_content": {"open": thinking.opens, "close": thinking.closes, "content": "text"}
    }
    if parser.call_form:
        fields["tool_calls"] = parser.call_form
    ends += f"|{thinking.framing}" if thinking.framing else ""
    fields["content"] = {"close_pattern": ends, "content": "text", "repeats": True, "join": ""}
    return {"defaults": {"role": "assistant"}, "start_anchor": cue, "fields": fields}


def _with_key(app: FastAPI, key: str | None) -> FastAPI:
    async def check(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if secrets.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {key}".encode()):
            return await answer(request)
        return JSONResponse({"error": {"message": "The API key is missing or wrong.", "code": "invalid_api_key"}}, 401)

    if key:
        app.middleware("http")(check)
    return app


def _write(model: PreTrainedModel, source: ModelRef, chat: Chat, folder: Path) -> None:
    if source.stage and model.dtype != torch.float32:
        warn(
            "the server takes merged 16-bit weights, which round an adapter's update. A release's `check` scores that."
        )
    vars(model.config).pop("quantization_config", None)
    model.hf_quantizer = None
    model.generation_config = GenerationConfig(eos_token_id=chat.stops, pad_token_id=chat.tokenizer.pad_token_id)
    write_shards(model, whole_weights(model, model.dtype), folder)
    if chat.tokenizer.chat_template and not getattr(chat.tokenizer, "response_template", None):
        chat.tokenizer.response_template = response_template(chat)
    save_tokenizer(source, chat, folder)


def serve(
    load: Callable[[], PreTrainedModel], source: ModelRef, chat: Chat, host: str, port: int, key: str | None
) -> None:
    """Until it is stopped. The server reads only folders, and takes a folder's name for the model's."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # So that the copy of the weights is removed.
    with tempfile.TemporaryDirectory(prefix="fairl-serve-") as temporary:
        _write(load(), source, chat, Path(temporary, source.name))
        build = server.build_server
        with (
            contextlib.chdir(temporary),
            patch.object(server, "build_server", lambda *a, **k: _with_key(build(*a, **k), key)),
        ):
            Serve(
                source.name, host=host, port=port, trust_remote_code=source.root.trust_remote_code, log_level="warning"
            )
