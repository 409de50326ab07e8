"""A chat with a finished model, through the same template and sampler as its evaluations."""

import secrets
from pathlib import Path

from fairl_steps.core.errors import UserError
from fairl_steps.core.progress import warn
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.sources import Data
from fairl_steps.core.specs import ModelRef
from fairl_steps.lib.data.messages import Message, simplified
from fairl_steps.lib.data.values import Dropped
from fairl_steps.lib.generation.backends import BuiltIn
from fairl_steps.lib.generation.next_token import Request
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.adapters import load_trained
from fairl_steps.lib.models.loading import context_length, load_chat, stop_tokens
from fairl_steps.lib.prefix.forward import share_prefixes, why_cannot_share_prefixes


class Dialogue:
    def __init__(self, source: ModelRef, store: Path, sampling: Sampling, system: str | None) -> None:
        self.chat, self.system = load_chat(source), system
        self.turns: list[Message] = []
        dtype = hardware.weight_dtype(source.root.dtype, hardware.precision())
        model = load_trained(source, store, dtype, device_map={"": hardware.device()}).eval()
        share_prefixes(model, why_cannot_share_prefixes(model.config, True))
        self.backend = BuiltIn(model, sampling, stop_tokens(source, self.chat), hardware.token_budget(None))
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
        ended = ids[-1] in backend.stops
        reply = self.chat.decode(ids[:-1] if ended else ids)
        if self.chat.tokenizer.chat_template:
            self.turns = [*turns, {"role": "assistant", "content": reply}]
        if not ended:
            warn("the reply was cut off at --max-new-tokens.")
        return reply
