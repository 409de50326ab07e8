"""A chat with a finished model, through the same template and sampler as its evaluations."""

import secrets
from pathlib import Path

from fairl_steps.core.errors import UserError
from fairl_steps.core.progress import warn
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.sources import Data
from fairl_steps.core.specs import ModelRef
from fairl_steps.lib.data.messages import Message, simplified
from fairl_steps.lib.data.reply_parser import ReplyParser
from fairl_steps.lib.data.values import Dropped
from fairl_steps.lib.generation.backends import BuiltIn
from fairl_steps.lib.generation.next_token import Request
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.adapters import load_trained
from fairl_steps.lib.models.loading import context_length, load_chat
from fairl_steps.lib.probe.choice import take_shortcuts


class Dialogue:
    def __init__(self, source: ModelRef, store: Path, sampling: Sampling, system: str | None) -> None:
        self.chat, self.system = load_chat(source), system
        self.parse = ReplyParser(self.chat)
        self.turns: list[Message] = []
        dtype = hardware.weight_dtype(source.root.dtype, hardware.precision())
        model = load_trained(source, store, dtype, device_map={"": hardware.device()}).eval()
        take_shortcuts(model, generating=True)
        self.backend = BuiltIn(model, sampling, self.chat.stops, hardware.token_budget(None))
        if not self.chat.tokenizer.chat_template:
            warn(f"{source.name} has no chat template, so it continues each line by itself.")

    def answer(self, text: str) -> str:
        backend, turns = self.backend, [*self.turns, {"role": "user", "content": text}]
        try:
            row = {"prompt": simplified(turns, "user"), "system": self.system}
            prompt = self.chat.prompt(row, Data(path="", special_tokens="allow"))
        except Dropped as error:
            raise UserError(str(error)) from None
        if len(prompt) + backend.settings.max_new_tokens > (context_length(backend.model.config) or 10**9):
            raise UserError("the chat and its reply would be longer than the model can read. Type /reset.")
        ids = backend.generate([Request(prompt, (secrets.randbits(32),))], 1)[0][0].ids
        reply = self.parse(prompt, ids)
        if self.chat.tokenizer.chat_template:
            self.turns = [*turns, reply.to_message()]
        if not reply.finished:
            warn("the reply was cut off at --max-new-tokens.")
        return reply.with_think_tags
