"""Makes a `ParsedReply` of the token ids that a model wrote."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from fairl_steps.core.errors import UserError
from fairl_steps.core.progress import warn
from fairl_steps.lib.data.chat import Chat
from fairl_steps.lib.data.chat_template import CALL, FUNCTION, TOOLS
from fairl_steps.lib.data.messages import Message
from fairl_steps.lib.data.replies import THINK_TAGS, THINKING, ParsedReply, Thinking
from fairl_steps.lib.data.tool_calls import Tools, to_tool_call

# The `tool_calls` field of a response template, as Transformers' parser takes it.
CallForm = dict[str, Any]
_NAMED_JSON = {
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
OWN_CALL_FORMS: list[CallForm] = [
    # gpt-oss names the function before its channel in the template, and mostly after it when it writes by itself.
    _NAMED_JSON
    | {
        "open_pattern": r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+)[^{]*?<\|message\|>",
        "close": "<|call|>",
    },
    # Mistral.
    _NAMED_JSON
    | {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
    },
]
# Enough to hold the mark with which a template opens the reasoning.
PROMPT_ENDING = 24


class ReplyParser:
    def __init__(self, chat: Chat) -> None:
        self.tokenizer, self.stops = chat.tokenizer, chat.stops
        self.published: dict[str, Any] = (getattr(self.tokenizer, "response_template", None) or {}).get("fields", {})
        self.thinking = self._thinking()
        self.sample_call = chat.template.sample(CALL) if self.tokenizer.chat_template else ""
        markup = "".join([self.sample_call, self.thinking.opens, self.thinking.closes, self.thinking.framing or ""])
        special = {n: token.content for n, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        # Special tokens that are no part of a reply's markup are left out of its text.
        self.skipped = {n for n, text in special.items() if text not in markup.replace("\\", "") or n in self.stops}
        self.has_warned = False

    def _thinking(self) -> Thinking:
        template = str(self.tokenizer.chat_template)
        if known := next((thinking for mark, thinking in THINKING.items() if mark in template), None):
            return known
        own = self.published.get("reasoning_content") or self.published.get("thinking") or {}
        opens, closes = own.get("open"), own.get("close")
        is_literal = isinstance(opens, str) and isinstance(closes, str)
        return Thinking(str(opens).strip(), str(closes).strip()) if is_literal else THINK_TAGS

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _call_forms(self) -> Iterator[CallForm]:
        """The tokenizer's own, fairl's, and those of TRL's response templates."""
        yield from filter(None, [self.published.get("tool_calls")])
        yield from OWN_CALL_FORMS
        from trl import chat_template_utils

        # Of two for one family, the later is for its newer models.
        for template in reversed(vars(chat_template_utils).values()):
            if isinstance(template, dict) and "tool_calls" in template.get("fields", {}):
                yield template["fields"]["tool_calls"]

    @cached_property
    def call_form(self) -> CallForm | None:
        """The form that reads back what the template writes. So an edited template finds its form too."""
        if FUNCTION["name"] not in self.sample_call:
            return None
        written = ParsedReply.from_text(self.sample_call, thinking=self.thinking).content
        return next(
            (
                form
                for form in self._call_forms()
                if [c["function"] for c in _calls(written, form, TOOLS)[0]] == [FUNCTION]
            ),
            None,
        )

    def __call__(self, prompt: list[int], ids: list[int], tools: Tools = None, stop: Sequence[str] = ()) -> ParsedReply:
        """`ids` end with a stop token, unless the reply was cut off. `tools` give the arguments their types."""
        finished = ids[-1] in self.stops
        text = self._decode([token for token in (ids[:-1] if finished else ids) if token not in self.skipped])
        if places := [place for one in stop if (place := text.find(one)) >= 0]:
            text, finished = text[: min(places)], True
        reply = ParsedReply.from_text(text, finished, self._decode(prompt[-PROMPT_ENDING:]), self.thinking)
        if finished and self.call_form and not places:
            # Some forms close a call with the token that ends the reply.
            ending = self._decode(ids[-1:])
            reply.tool_calls, rest = _calls(reply.content + ending, self.call_form, tools)
            reply.content = rest.removesuffix(ending).strip() if reply.tool_calls else reply.content
        elif tools and not self.call_form and not self.has_warned:
            self.has_warned = True
            warn("fairl cannot read this chat template's tool calls, so they stay in the replies' content.")
        if self.thinking.framing:
            reply.content = re.sub(self.thinking.framing, "", reply.content).strip()
        return reply

    def without_thinking(self, prompt: list[int]) -> list[int]:
        """A prompt, with any reasoning that it has opened closed again."""
        is_open = self._decode(prompt[-PROMPT_ENDING:]).rstrip().endswith(self.thinking.opens)
        return prompt + (
            self.tokenizer.encode(f"{self.thinking.closes}\n\n", add_special_tokens=False) if is_open else []
        )

    def has_malformed_call(self, reply: ParsedReply) -> bool:
        """Whether a finished reply begins a call that cannot be read."""
        form = self.call_form or {}
        openings = [form["open"]] if isinstance(form.get("open"), str) else form.get("open") or []
        patterns = [
            *map(re.escape, filter(str.strip, map(str.strip, openings))),
            *filter(None, [form.get("open_pattern")]),
        ]
        return reply.finished and not reply.tool_calls and any(re.search(one, reply.content) for one in patterns)


def _calls(text: str, form: CallForm, tools: Tools) -> tuple[list[Message], str]:
    """A text's tool calls, and the rest of it. If one is malformed, all of it stays text."""
    from transformers.utils.chat_parsing import parse_response

    rest = {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""}
    template = {"start_anchor": "\0", "fields": {"tool_calls": form, "content": rest}}
    with suppress(ValueError, TypeError, RecursionError, UserError):
        message = parse_response(text, template, prefix="", tools=tools)
        return [to_tool_call(call, "reply") for call in message.get("tool_calls", [])], message.get("content", "")
    return [], text
