"""The shared-prefix sampler: a prompt runs once, and its keys and values are kept once for all its replies.

A fixed number of slots each hold one prompt and its replies. A finished reply leaves the batch, and a finished slot
takes the next prompt.
"""

from collections import deque

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fairl_steps.core.settings.generation import Sampling
from fairl_steps.lib.generation.cache import Cache
from fairl_steps.lib.generation.cuda_graphs import CudaGraphRunner
from fairl_steps.lib.generation.next_token import Request, pick
from fairl_steps.lib.generation.states import States
from fairl_steps.lib.models.families import carries_state, text_backbone
from fairl_steps.lib.models.head import all_logits
from fairl_steps.lib.prefix.attention import Options, TreeAttention
from fairl_steps.lib.prefix.forward import run_backbone
from fairl_steps.lib.prefix.shortcuts import shortcuts_of
from fairl_steps.lib.prefix.tree import fold, pack_by_token_budget
from fairl_steps.lib.prefix.tree_states import TreeStates


class Sampler:
    def __init__(
        self, model: PreTrainedModel, requests: list[Request], replies: int, settings: Sampling, stops: list[int]
    ) -> None:
        self.model, self.requests, self.settings, self.stops = model, requests, settings, stops
        slots = min(len(requests), max(1, settings.concurrency // replies))
        self.cache = Cache(slots, replies, max(len(request.prompt) for request in requests), settings.max_new_tokens)
        self.backbone = text_backbone(model)
        self.states = States(slots, replies) if carries_state(model.config) else None
        self.results: list[list[list[int]]] = [[[] for _ in range(replies)] for _ in requests]
        # For each slot, the index of its request.
        self.holder = [0] * slots
        # [slots, replies]: whether each reply goes on, and its last token.
        self.live = torch.zeros(slots, replies, dtype=torch.bool)
        self.last = torch.zeros(slots, replies, dtype=torch.long)
        # [slots]: the tokens of each one's prompt, and those that its replies have so far.
        self.prompt_lengths, self.made = torch.zeros(2, slots, dtype=torch.long)
        self.draws = torch.ones(slots, replies, settings.max_new_tokens)
        # [slots, replies, vocabulary]: the tokens that a repetition penalty applies to.
        self.seen: Tensor | None = None
        self.graph_runner: CudaGraphRunner | None = None
        if settings.repetition_penalty != 1:
            vocabulary = self.backbone.config.vocab_size
            self.seen = torch.zeros(slots, replies, vocabulary, dtype=torch.bool, device=self.backbone.device)

    @torch.no_grad()
    def run(self, budget: int) -> list[list[list[int]]]:
        if shortcuts_of(self.model).cuda_graphs:
            self.graph_runner = CudaGraphRunner(self._next_logits, self.backbone.device)
        # Longest first, so that the prompts in the slots are of similar length.
        waiting = deque(sorted(range(len(self.requests)), key=lambda index: -len(self.requests[index].prompt)))
        while waiting or self.live.any():
            free = (~self.live.any(1)).nonzero()[:, 0].tolist()
            # Starting a few prompts at once costs little more than starting one.
            if waiting and len(free) >= min(len(waiting), len(self.holder) / 8):
                starting = [(slot, waiting.popleft()) for slot in free[: len(waiting)]]
                for batch in pack_by_token_budget([[self.requests[index].prompt] for _, index in starting], budget):
                    self._start([starting[n] for n in batch])
            else:
                self._step()
        # It refers back to the sampler, which would keep the cache until a garbage collection.
        self.graph_runner = None
        return self.results

    def _start(self, starting: list[tuple[int, int]]) -> None:
        backbone, slots = self.backbone, torch.tensor([slot for slot, _ in starting])
        tree = fold([self.requests[index].prompt for _, index in starting])
        places = []
        for (slot, index), path in zip(starting, tree.paths, strict=True):
            request = self.requests[index]
            self.holder[slot], self.live[slot], self.made[slot], self.prompt_lengths[slot] = index, True, 0, len(path)
            if self.settings.temperature:
                self.draws[slot] = request.draws(*self.draws.shape[1:])
            if self.seen is not None:
                self.seen[slot] = False
                self.seen[slot, :, request.prompt] = True
            places.append(
                torch.stack([torch.full((len(path),), slot), torch.arange(len(path)), torch.from_numpy(path)])
            )
        all_places = torch.cat(places, 1).to(backbone.device)
        over_tree = TreeAttention(tree, backbone.attention_kernel, backbone.device)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            self.cache.store_prompts(layer, key, value, all_places)
            return over_tree(layer, query, key, value, options)

        mixing: dict[str, object] = {"attend": attend}
        if self.states:
            self.states.begin(slots)
            mixing["recur"] = TreeStates(tree, keep=self.states.store_prompts)
        hidden = run_backbone(backbone, tree.tokens, tree.positions, **mixing).last_hidden_state[0]
        replies = self.live.shape[1]
        logits = self._logits(hidden[[int(path[-1]) for path in tree.paths]]).repeat_interleave(replies, 0)
        self._emit(logits, slots.repeat_interleave(replies), torch.arange(replies).repeat(len(slots)))

    def _step(self) -> None:
        slot, reply = self.live.nonzero().T
        slots, replies = self.live.shape
        extents = [int(slot.max()) + 1, int(self.prompt_lengths[slot].max()), int(self.made[slot].max())]
        if self.graph_runner is None:
            inputs = self._inputs(slot, reply, *extents)
            logits = self._next_logits(*(values.to(self.backbone.device) for values in inputs))
        else:
            # A graph has fixed shapes, so finished replies run along and the sizes are rounded up to a few.
            least, most = (max(1, 32 // replies), 256, 256), (slots, self.cache.prompt_size, self.cache.reply_size)
            sizes = zip(extents, least, most, strict=True)
            extents = [min(high, max(low, 1 << (size - 1).bit_length())) for size, low, high in sizes]
            every = torch.arange(extents[0] * replies)
            logits = self.graph_runner(*self._inputs(every // replies, every % replies, *extents))[
                slot * replies + reply
            ]
        self._emit(logits, slot, reply)

    def _inputs(self, slot: Tensor, reply: Tensor, used: int, prompt_width: int, reply_width: int) -> list[Tensor]:
        prompts, place = self.prompt_lengths[:used, None], (self.made[:used, None] - 1).clamp(min=0)
        in_prompt = torch.arange(prompt_width)
        to_prompt = (prompts + place - in_prompt).masked_fill(in_prompt >= prompts, -1)
        rows = [slot, reply, place[slot, 0].clamp(max=reply_width - 1), self.last[slot, reply]]
        return [torch.stack([*rows, (prompts + place)[slot, 0]]), to_prompt, place - torch.arange(reply_width)]

    def _next_logits(self, rows: Tensor, to_prompt: Tensor, to_reply: Tensor) -> Tensor:
        self.cache.begin_step(rows[:3], to_prompt, to_reply)
        mixing: dict[str, object] = {"attend": self.cache}
        if self.states:
            self.states.begin(rows[0], rows[1])
            mixing["recur"] = self.states
        return self._logits(run_backbone(self.backbone, rows[3], rows[4], **mixing).last_hidden_state[0])

    def _logits(self, hidden: Tensor) -> Tensor:
        return all_logits(self.model, hidden).to(self.backbone.device)

    def choose(self, logits: Tensor, slot: Tensor, reply: Tensor) -> Tensor:
        """The next token of each reply that `slot` and `reply` name. `logits` is [replies, vocabulary]."""
        made, device = self.made[slot], logits.device
        seen = None if self.seen is None else self.seen[slot, reply]
        return pick(logits, self.settings, self.stops, made.to(device), seen, self.draws[slot, reply, made].to(device))

    def _emit(self, logits: Tensor, slot: Tensor, reply: Tensor) -> None:
        made, tokens = self.made[slot], self.choose(logits, slot, reply)
        if self.seen is not None:
            self.seen[slot, reply, tokens] = True
        self.last[slot, reply] = tokens = tokens.cpu()
        self.made[slot.unique()] += 1
        self.live[slot, reply] = ~torch.isin(tokens, torch.tensor(self.stops)) & (
            made + 1 < self.settings.max_new_tokens
        )
        for at, number, token in zip(slot.tolist(), reply.tolist(), tokens.tolist(), strict=True):
            self.results[self.holder[at]][number].append(token)
