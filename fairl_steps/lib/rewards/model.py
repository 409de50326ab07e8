"""A reward that a reward model gives. It reads text, with its own tokenizer, and never the policy's token ids."""

from pathlib import Path

import torch

from fairl_steps.core.errors import UserError
from fairl_steps.core.progress import warn
from fairl_steps.core.settings.sources import Data
from fairl_steps.core.specs import ModelRef
from fairl_steps.lib.data.chat import Sequence
from fairl_steps.lib.data.messages import as_turns
from fairl_steps.lib.data.values import Dropped
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.adapters import load_trained
from fairl_steps.lib.models.loading import context_length, load_chat
from fairl_steps.lib.models.offload import on_device
from fairl_steps.lib.prefix.batches import batch_of
from fairl_steps.lib.prefix.forward import patch_forward_for_scores
from fairl_steps.lib.prefix.packing import pack_by_token_budget
from fairl_steps.lib.prefix.shortcuts import is_shared
from fairl_steps.lib.probe.choice import take_shortcuts
from fairl_steps.lib.rewards.base import Completion, checked


class ModelScorer:
    def __init__(self, source: ModelRef, store: Path, budget: int, share: bool = True, offload: bool = False) -> None:
        self.name, self.budget, self.offload = source.name, budget, offload
        self.chat = load_chat(source)
        dtype = hardware.weight_dtype(source.root.dtype, hardware.precision())
        self.model = load_trained(source, store, dtype, scorer=True).eval()
        self.model.config.get_text_config().pad_token_id = self.chat.tokenizer.pad_token_id
        self.limit = min(context_length(self.model.config) or 10**9, self.chat.tokenizer.model_max_length)
        if not offload:
            self.model.to(hardware.device())
        take_shortcuts(self.model, share)
        patch_forward_for_scores(self.model)

    def _tokens(self, completion: Completion) -> list[int]:
        tokenizer = self.chat.tokenizer
        # A policy must not be able to close its own turn in the judge's eyes.
        text = completion.reply.with_think_tags
        while self.chat.special.search(text):
            text = self.chat.special.sub("", text)
        if tokenizer.sep_token and not tokenizer.chat_template:  # An encoder, which reads pairs of texts.
            question = "\n".join(turn["content"] for turn in as_turns(completion.prompt, "user"))
            return list(tokenizer.encode(question, text, verbose=False))
        row = completion.row | {"prompt": completion.prompt, "messages": None}
        data = Data(path="", special_tokens="allow") if completion.chat else Data(path="", chat=False)
        try:
            return self.chat.scored(row, data, text)
        except (Dropped, UserError) as error:
            raise UserError(f"the reward model {self.name} cannot read a row: {error}") from None

    @torch.no_grad()
    def __call__(self, completions: list[Completion]) -> list[float]:
        rows = list(map(self._tokens, completions))
        if overlong := sum(len(ids) > self.limit for ids in rows):
            warn(
                f"{overlong} texts are longer than the {self.limit} tokens that {self.name} reads; it gets their ends."
            )
            rows = [ids if len(ids) <= self.limit else ids[:1] + ids[1 - self.limit :] for ids in rows]
        scores = [0.0] * len(rows)
        with on_device(self.model, self.offload):
            for batch in pack_by_token_budget([[ids] for ids in rows], self.budget, shared=is_shared(self.model)):
                inputs = batch_of(
                    [Sequence.of(rows[n], []) for n in batch], self.chat.tokenizer.pad_token_id, self.model.device
                )
                logits = self.model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
                for index, score in zip(batch, logits[:, 0].tolist(), strict=True):
                    scores[index] = score
        try:
            return checked(scores, len(rows))
        except ValueError as error:
            raise UserError(f"the reward model {self.name} {error}. Try its `dtype: float32`.") from None
