"""A model's chat template. Templates want their messages spelled in different ways, which sample chats find out."""

import json
import os
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from fairl_steps.lib.data.messages import REASONING_KEYS, Message, Tools, reasoning_of, with_arguments_as_text
from fairl_steps.lib.data.values import Dropped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would make every day's tokens differ.
TEMPLATE_DATE = datetime(2024, 7, 26)

QUESTION: Message = {"role": "user", "content": "Hi"}
ANSWER: Message = {"role": "assistant", "content": "Bye"}
FUNCTION: Message = {"name": "look_up", "arguments": {"city": "Oslo", "days": 2}}
# Some templates insist on an id of nine characters.
CALL: Message = ANSWER | {"content": "", "tool_calls": [{"id": "call00001", "type": "function", "function": FUNCTION}]}
RESULT: Message = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": "Snow"}
_PARAMETERS = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
_SIGNATURE = {"name": "look_up", "description": "Weather", "parameters": {"type": "object", "properties": _PARAMETERS}}
TOOLS: Tools = [{"type": "function", "function": _SIGNATURE}]


@dataclass(frozen=True)
class CallSpelling:
    arguments_as_text: bool = False
    # Whether a message that only calls tools has None for its content.
    no_content: bool = False


@cache
def _dated(template: str) -> str:
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: json.dumps(TEMPLATE_DATE.strftime(found[2])), template)


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer

    def render(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        """Raises `Dropped` if the template fails."""
        calls = self.call_spelling if any(message.get("tool_calls") for message in messages) else CallSpelling()
        return self._render(messages, tools, ask, self.wants_parts, calls)

    def sample(self, *replies: Message) -> str:
        """What the template writes for these turns after a question, or nothing if it cannot."""
        tools = TOOLS if any(reply.get("tool_calls") for reply in replies) else None
        try:
            prompt, whole = self.render([QUESTION], tools, ask=True), self.render([QUESTION, *replies], tools)
        except Dropped:
            return ""
        return whole[len(os.path.commonprefix([prompt, whole])) :]

    @cached_property
    def wants_parts(self) -> bool:
        """Templates for images may read a message's content only as a list of parts."""
        return not self._shows("Bye", ANSWER, False, CallSpelling()) and self._shows(
            "Bye", ANSWER, True, CallSpelling()
        )

    @cached_property
    def call_spelling(self) -> CallSpelling:
        spellings = [CallSpelling(as_text, none) for none in (False, True) for as_text in (False, True)]
        return next((one for one in spellings if self._shows("Oslo", CALL, self.wants_parts, one)), CallSpelling())

    def _shows(self, word: str, reply: Message, as_parts: bool, calls: CallSpelling) -> bool:
        try:
            return word in self._render(
                [QUESTION, reply], TOOLS if "tool_calls" in reply else None, False, as_parts, calls
            )
        except Dropped:
            return False

    def _render(self, messages: list[Message], tools: Tools, ask: bool, as_parts: bool, calls: CallSpelling) -> str:
        spelled = [_spelled(message, as_parts, calls) for message in messages]
        try:
            template = _dated(self.tokenizer.get_chat_template(tools=tools))
            text: str = self.tokenizer.apply_chat_template(
                spelled, tools=tools, chat_template=template, add_generation_prompt=ask, tokenize=False
            )
        except (TemplateError, TypeError, ValueError, AttributeError) as error:
            raise Dropped(f"the chat template fails: {error}") from None
        return text


def _spelled(message: Message, as_parts: bool, calls: CallSpelling) -> Message:
    message = dict(message)
    if reasoning := reasoning_of(message):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)  # Each template reads one of them.
    if as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if message.get("tool_calls") and calls.no_content:
        message["content"] = message["content"] or None
    if message.get("tool_calls") and calls.arguments_as_text:
        message["tool_calls"] = list(map(with_arguments_as_text, message["tool_calls"]))
    return message
