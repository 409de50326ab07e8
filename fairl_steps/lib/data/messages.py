"""Chats in the spellings of OpenAI, ShareGPT and Anthropic, turned into the messages that chat templates take."""

import json
import re
from typing import Any

from fairl_steps.core.errors import UserError, brief, suggest
from fairl_steps.lib.data.values import as_text

Message = dict[str, Any]
Tools = list[Message] | None

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def parsed(value: Any, name: str) -> Any:
    """A structure that a table, or OpenAI's format, holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise UserError(f"'{name}' should hold JSON, with double quotes, but is {brief(value)}.") from None


def _content(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return as_text(value, name)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        raise UserError(f"'{name}' has a part that is not text: {brief(value)}. Only text can be trained on.")
    return "".join(part["text"] for part in value)


def to_tool_call(call: Any, name: str) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"'{name}' has a tool call without a name: {brief(call)}.")
    arguments = parsed(function.get("arguments") or {}, f"{name}: arguments")
    identifier = {"id": call["id"]} if call.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(turn: Any, name: str) -> Message:
    fields = {key.lower(): value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if speaker is None or not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise UserError(f"'{name}' should be a message with a role and content, but is {brief(turn)}.")
    speaker = str(speaker).strip().lower()
    if speaker not in ROLES:
        raise UserError(f"'{name}' has the role '{speaker}'. {suggest(speaker, set(ROLES.values()))}")
    content = _content(fields.pop("content", fields.pop("value", None)), name)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, ""
    message = {"role": ROLES[speaker], "content": content, **fields}
    if calls:
        calls = parsed(calls, name)
        message["tool_calls"] = [to_tool_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def to_messages(value: Any, name: str) -> list[Message]:
    value = parsed(value, name) if value else []
    turns = value if isinstance(value, list) else [value]
    return [_message(turn, f"{name}[{number}]") for number, turn in enumerate(turns)]


def text_or_messages(value: Any, name: str) -> str | list[Message]:
    in_a_cell = isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|from)"\s*:|\[\s*\{\s*"content".*"role"', value)
    return to_messages(value, name) if in_a_cell or isinstance(value, list | dict) else as_text(value, name)


def to_tools(value: Any) -> list[Message] | None:
    tools = parsed(value, "tools") if value else None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError(f"'tools' should be a list of tools, but is {brief(tools)}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools or []] or None


def from_transcript(text: str) -> list[Message] | None:
    """The turns of "\\n\\nHuman: ...\\n\\nAssistant: ...", or None for any other text."""
    before, *parts = TURN.split(text)
    if before.strip() or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    return [{"role": ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def conversation(row: dict[str, Any]) -> list[Message]:
    """A row's messages, with its system prompt."""
    messages = row.get("messages") or as_turns(row["prompt"], "user")
    if row.get("system") and messages[0]["role"] != "system":
        return [{"role": "system", "content": row["system"]}, *messages]
    return messages


def before_reply(messages: list[Message]) -> list[Message]:
    """A chat without its closing reply, if it has one."""
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def simplified(value: str | list[Message], role: str) -> str | list[Message]:
    """One message of `role` with nothing but content, as plain text."""
    if isinstance(value, list) and len(value) == 1 and value[0] == {"role": role, "content": value[0]["content"]}:
        return str(value[0]["content"])
    return value


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key]), "")


def with_arguments_as_text(call: Message) -> Message:
    """A tool call as OpenAI's API has it."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def says_nothing(value: str | list[Message]) -> bool:
    return not any(turn["content"].strip() or turn.get("tool_calls") for turn in as_turns(value, "user"))
