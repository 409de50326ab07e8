"""One episode as token ids. What the model has sampled is never tokenised again: results are only appended to it."""

from concurrent.futures import Future
from contextlib import suppress

from fairl_steps.core.errors import UserError
from fairl_steps.lib.data.chat import Chat, Sequence
from fairl_steps.lib.data.chat_template import CALL, QUESTION, RESULT, TOOLS
from fairl_steps.lib.data.messages import Message
from fairl_steps.lib.data.reply_parser import ReplyParser
from fairl_steps.lib.data.values import Dropped
from fairl_steps.lib.tools.session import Session
from fairl_steps.lib.tools.worker import in_thread

# The argument of a stand-in call, after which the template's text is taken.
PLACE = "Tromso"


def tokens_after_calls(chat: Chat, results: list[Message]) -> list[int]:
    """What the template writes between the token that ends a reply with calls and the start of the next reply."""
    calls = [
        {"id": one["tool_call_id"], "type": "function", "function": {"name": one["name"], "arguments": {"city": PLACE}}}
        for one in results
    ]
    ending = chat.tokenizer.convert_ids_to_tokens(chat.endings.of_calls)
    # Some templates take only one call in a reply.
    for written in (calls, calls[:1]):
        with suppress(Dropped):
            text = chat.render([QUESTION, CALL | {"tool_calls": written}, *results], TOOLS, ask=True)
            _, found, rest = text.partition(PLACE)[2].partition(ending)
            if found:
                return chat.encode(ending + rest)[len(chat.encode(ending)) :]
    raise UserError("the chat template cannot write a tool's result. Give the model `chat_template: chatml_tools`.")


def check_template(parse: ReplyParser, chat: Chat) -> None:
    if not parse.call_form or RESULT["content"] not in chat.decode(tokens_after_calls(chat, [RESULT])):
        fix = "Give the model `chat_template: chatml_tools`, and teach it that with SFT."
        raise UserError(f"fairl cannot read tool calls and write their results in this chat template. {fix}")


class Episode:
    """`room` is the most tokens that it may hold before a turn begins."""

    def __init__(self, session: Session, chat: Chat, parse: ReplyParser, prompt: list[int], room: int) -> None:
        self.session, self.chat, self.parse, self.room = session, chat, parse, room
        self.prompt, self.sequence = prompt, Sequence.of(prompt, [])
        # Of the sampled tokens, if the back end gives them.
        self.log_probs: list[float] = []

    def after_turn(self, ids: list[int], log_probs: list[float] | None = None) -> Future[list[int]] | None:
        reply = self.parse(self.sequence.ids, ids, self.session.row.get("tools"))
        self._append(ids, sampled=True)
        self.log_probs += log_probs or []
        goes_on = self.session.add_reply(reply, self.parse.has_malformed_call(reply))
        return in_thread(self._results) if goes_on else None

    def _append(self, ids: list[int], sampled: bool) -> None:
        self.sequence.ids += ids
        self.sequence.trained += [sampled] * len(ids)

    def _results(self) -> list[int]:
        results = self.session.results()
        ids = tokens_after_calls(self.chat, results)
        if len(self.sequence.ids) + len(ids) > self.room:
            del self.session.messages[-len(results) :]
            self.session.stop_at("max_length")
            return []
        self._append(ids, sampled=False)
        return ids
