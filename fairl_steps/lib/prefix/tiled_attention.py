"""A block's attention from oneDNN's products, for AMD's processors. torch's kernel uses MKL, which is slow there."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from fairl_steps.lib.prefix.joined_attention import Block

# Queries of one tile, over all heads that share a key head. More would leave the cache.
ROWS = 256
# With fewer pairs of a query and a key, the calls cost more than they save.
LEAST_PAIRS = 2**15


@cache
def is_quicker_in_tiles() -> bool:
    """By the processor's name, since a timing could choose otherwise on resuming, and change the rounding."""
    return "AMD" in torch.cpu.get_capabilities()["cpu_name"] and torch.backends.mkldnn.is_available()


def _product(rows: Tensor, columns: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ columns.T + bias`"""
    return torch.ops.mkldnn._linear_pointwise.default(rows, columns, bias, "none", [], "")


@dataclass
class TiledBlock(Block):
    def _tiles(self, query: Tensor, key: Tensor) -> Iterator[tuple[tuple[slice, slice], int, int, Tensor | None]]:
        """For each: its tokens and heads, its key head, how many keys it sees, and which of the last it may not."""
        group = query.shape[1] // key.shape[1]
        step = max(1, ROWS // group)
        later = torch.ones(step, step, dtype=torch.bool).triu(1).repeat_interleave(group, 0)
        for head in range(key.shape[1]):
            for start in range(0, len(query), step):
                count = min(step, len(query) - start)
                place = slice(start, start + count), slice(head * group, (head + 1) * group)
                if self.causal:
                    yield place, head, start + count, later[: count * group, :count]
                else:
                    yield place, head, len(key), None

    def forward(self, inputs: list[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        query, (keys, values) = inputs[0], (states.transpose(0, 1).contiguous() for states in inputs[1:])
        output, log_sum = query.new_empty(query.shape), query.new_empty(query.shape[:2])
        for place, head, seen, hidden in self._tiles(*inputs[:2]):
            scores = _product((query[place] * scale).flatten(0, 1), keys[head, :seen])  # [rows, keys]
            if hidden is not None:
                scores[:, -hidden.shape[1] :].masked_fill_(hidden, -torch.inf)
            weights = scores.softmax(1)
            output[place] = _product(weights, values[head, :seen].T).view_as(output[place])
            log_sum[place] = (scores.amax(1) - weights.amax(1).log()).view_as(log_sum[place])
        return output, log_sum

    def backward(
        self, gradient: Tensor, inputs: list[Tensor], output: Tensor, log_sum: Tensor, scale: float
    ) -> list[Tensor]:
        query, (keys, values) = inputs[0], (states.transpose(0, 1).contiguous() for states in inputs[1:])
        of_query, of_keys, of_values = query.new_empty(query.shape), torch.zeros_like(keys), torch.zeros_like(values)
        expected = (gradient * output).sum(2)
        for place, head, seen, hidden in self._tiles(*inputs[:2]):
            rows, of_rows = (query[place] * scale).flatten(0, 1), gradient[place].flatten(0, 1).contiguous()
            weights = _product(keys[head, :seen], rows, -log_sum[place].flatten()).exp_()  # [keys, rows]
            if hidden is not None:
                weights[-hidden.shape[1] :].masked_fill_(hidden.T, 0)
            of_scores = _product(values[head, :seen], of_rows, -expected[place].flatten()).mul_(weights)
            of_values[head, :seen] += _product(weights, of_rows.T)
            of_keys[head, :seen] += _product(of_scores, rows.T)
            of_query[place] = _product(keys[head, :seen].T.contiguous(), of_scores.T).T.view_as(of_query[place])
        return [of_query.mul_(scale), of_keys.transpose(0, 1), of_values.transpose(0, 1)]


def large_ones_in_tiles(blocks: list[Block]) -> list[Block]:
    def pairs(block: Block) -> int:
        return (block.queries.stop - block.queries.start) * (block.keys.stop - block.keys.start)

    return [TiledBlock(**vars(block)) if pairs(block) >= LEAST_PAIRS else block for block in blocks]
