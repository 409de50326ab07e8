"""The sampler's keys and values, and a new token's attention over them.

At one token for each reply, an operation costs more to start than to do. So whatever the layers have in common is
worked out once in a step, and everything is kept in the shape that the products take.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairl_steps.lib.models.fused_ops import capped
from fairl_steps.lib.prefix.attention import Options


@dataclass
class Places:
    """Where a step's rows belong, for all layers of one kind. A cell is one reply under one key head of one slot."""

    # For each row and key head: its cell, and the place of its token among all the cells' tokens.
    cells: Tensor
    tokens: Tensor
    # What may not be attended to: [slots * key heads, replies, 1, cached tokens].
    hidden: Tensor


@dataclass
class Run:
    """Several tokens that continue one reply, such as a tool's result."""

    slot: int
    reply: int
    prompt_length: int
    # How many of the reply's tokens are in the cache.
    start: int
    tokens: list[int]

    @property
    def positions(self) -> range:
        return range(self.prompt_length + self.start, self.prompt_length + self.start + len(self.tokens))


class Cache:
    """Allocated once for each layer. A slot holds one prompt, and its replies."""

    def __init__(self, slots: int, replies: int, prompt_size: int, reply_size: int) -> None:
        self.slots, self.replies, self.prompt_size, self.reply_size = slots, replies, prompt_size, reply_size
        # By layer, keys and values: [slots * key heads, tokens, size] and [cells, tokens, size].
        self.of_prompts: dict[nn.Module, list[Tensor]] = {}
        self.of_replies: dict[nn.Module, list[Tensor]] = {}

    def store_prompts(self, layer: nn.Module, key: Tensor, value: Tensor, places: Tensor) -> None:
        """`key` and `value` are [nodes, key heads, size]. `places` is [3, prompt tokens]: slot, position and node."""
        heads, sizes = key.shape[1], (key.shape[2], value.shape[2])
        if layer not in self.of_prompts:
            prompts, cells = self.slots * heads, self.slots * heads * self.replies
            self.of_prompts[layer] = [key.new_zeros(prompts, self.prompt_size, size) for size in sizes]
            self.of_replies[layer] = [key.new_zeros(cells, self.reply_size, size) for size in sizes]
        slot, position, node = places.to(key.device)
        for cached, states in zip(self.of_prompts[layer], (key, value), strict=True):
            cached.unflatten(0, (-1, heads))[slot, :, position] = states[node]

    def grow(self, reply_size: int) -> None:
        for cached in self.of_replies.values():
            cached[:] = [F.pad(states, (0, 0, 0, reply_size - self.reply_size)) for states in cached]
        self.reply_size = reply_size

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor, runs: list[Run]) -> list[Tensor]:
        """Stores runs of tokens, [tokens, key heads, size]. Returns the keys and the values of their whole paths."""
        heads, wholes = key.shape[1], []
        for of_prompts, of_replies, states in zip(
            self.of_prompts[layer], self.of_replies[layer], (key, value), strict=True
        ):
            prompts, replies = of_prompts.unflatten(0, (-1, heads)), of_replies.unflatten(0, (-1, heads, self.replies))
            pieces = []
            for run, new in zip(runs, states.split([len(run.tokens) for run in runs]), strict=True):
                own = replies[run.slot, :, run.reply, : run.start + len(new)].transpose(0, 1)
                own[run.start :] = new
                pieces += [prompts[run.slot, :, : run.prompt_length].transpose(0, 1), own]
            wholes.append(torch.cat(pieces))
        return wholes

    def begin_step(self, rows: Tensor, to_prompt: Tensor, to_reply: Tensor) -> None:
        """`rows` is [3, live replies]: each one's slot, its number in the slot, and the position of its new token.

        `to_prompt` and `to_reply` are [slots in use, replies, cached tokens]: the distance from the new token back to
        each cached one, which is negative where the cache holds no token.
        """
        self.rows, self.widths = rows, [to_prompt.shape[2], to_reply.shape[2]]
        self.distance = torch.cat([to_prompt, to_reply], 2)
        self.places: dict[tuple[int, int | None, torch.device], Places] = {}

    def _places(self, key: Tensor, window: int | None) -> Places:
        heads = key.shape[1]
        if (kind := (heads, window, key.device)) not in self.places:
            slot, reply, position = self.rows.to(key.device)[:, :, None]
            cells = (slot * heads + torch.arange(heads, device=key.device)) * self.replies + reply
            distance = self.distance.to(key.device)[:, None].expand(-1, heads, -1, -1).flatten(0, 1)[:, :, None]
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            self.places[kind] = Places(cells.flatten(), (cells * self.reply_size + position).flatten(), hidden)
        return self.places[kind]

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """All four tensors are [live replies, heads, size]."""
        places, size, group = self._places(key, options.window), key.shape[2], query.shape[1] // key.shape[1]
        for cached, states in zip(self.of_replies[layer], (key, value), strict=True):
            cached.flatten(0, 1).index_copy_(0, places.tokens, states.flatten(0, 1))
        prompts = places.hidden.shape[0]
        cells, queries = prompts * self.replies, query.reshape(-1, group, size)
        prompt_keys, prompt_values = (cached[:prompts, : self.widths[0]] for cached in self.of_prompts[layer])
        reply_keys, reply_values = (cached[:cells, : self.widths[1]] for cached in self.of_replies[layer])
        queries = query.new_zeros(cells, group, size).index_copy_(0, places.cells, queries * options.scale)
        # All of a slot's replies meet their prompt in one product.
        to_prompt = torch.bmm(queries.view(prompts, -1, size), prompt_keys.mT)  # [prompts, replies * group, tokens]
        to_reply = torch.bmm(queries, reply_keys.mT).view(prompts, -1, self.widths[1])
        scores = capped(torch.cat([to_prompt, to_reply], 2), options.softcap)
        scores.unflatten(1, (self.replies, group)).masked_fill_(places.hidden, torch.finfo(scores.dtype).min)
        if options.sinks is not None:
            sinks = options.sinks.to(scores).view(-1, group, 1).repeat(prompts // key.shape[1], self.replies, 1)
            scores = torch.cat([scores, sinks], 2)
        weights = scores.softmax(2)[..., : sum(self.widths)].to(value.dtype)
        on_prompt, on_reply = weights.split_with_sizes(self.widths, 2)
        output = torch.bmm(on_prompt, prompt_values).view(cells, group, -1)
        output = torch.baddbmm(output, on_reply.view(cells, group, -1), reply_values)
        return output.index_select(0, places.cells).view(*query.shape[:2], -1)
