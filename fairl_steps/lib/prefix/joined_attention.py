"""Attention over a tree, without a copy of a prefix for each branch.

The tree's attention mask is a set of blocks: each branch attends to itself causally, and each stretch of shared keys is
seen whole by the branches below it. The flash kernels attend to each block apart, and a query's results are joined by
their log-sum-exp. Given the joined output and log-sum-exp, a kernel's backward pass gives its block's share of the
gradients.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fairl_steps.lib.prefix.tree import Chunk


class Blocks(Protocol):
    """What one call of a kernel attends to. Tensors are [tokens, heads, size], and a log-sum-exp [tokens, heads]."""

    @property
    def queries(self) -> slice | Tensor: ...

    @property
    def keys(self) -> slice | Tensor: ...

    @property
    def causal(self) -> bool: ...

    def forward(self, inputs: list[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        """From the query, key and value: the output and its log-sum-exp."""

    def backward(
        self, gradient: Tensor, inputs: list[Tensor], output: Tensor, log_sum: Tensor, scale: float
    ) -> list[Tensor]:
        """The gradients of the inputs."""


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [states.transpose(0, 1)[None] for states in tensors]


@dataclass
class Block:
    """One block, on a CPU, which reads it where it lies."""

    queries: slice
    keys: slice
    causal: bool

    def forward(self, inputs: list[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, log_sum = kernel(*_heads_first(*inputs), 0.0, self.causal, scale=scale)
        return output[0].transpose(0, 1), log_sum[0].T

    def backward(
        self, gradient: Tensor, inputs: list[Tensor], output: Tensor, log_sum: Tensor, scale: float
    ) -> list[Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = kernel(*_heads_first(gradient, *inputs, output, log_sum), 0.0, self.causal, scale=scale)
        return [one[0].transpose(0, 1) for one in gradients]


class Level:
    """Blocks that have no query in common, in one call of the GPU's kernel for sequences of several lengths."""

    def __init__(self, blocks: list[Block], device: torch.device) -> None:
        self.causal = blocks[0].causal
        sides = [block.queries for block in blocks], [block.keys for block in blocks]
        self.queries, self.keys = (self._joined(side, device) for side in sides)
        lengths = [[one.stop - one.start for one in side] for side in sides]
        bounds = [torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=device) for side in lengths]
        self.sizes = (*bounds, *map(max, lengths))

    @staticmethod
    def _joined(slices: list[slice], device: torch.device) -> slice | Tensor:
        if all(one.stop == after.start for one, after in pairwise(slices)):
            return slice(slices[0].start, slices[-1].stop)
        return torch.from_numpy(np.r_[tuple(slices)]).to(device)

    def forward(self, inputs: list[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        kernel = torch.ops.aten._flash_attention_forward
        output, log_sum, *self.random_state, _ = kernel(*inputs, *self.sizes, 0.0, self.causal, False, scale=scale)
        return output, log_sum.T

    def backward(
        self, gradient: Tensor, inputs: list[Tensor], output: Tensor, log_sum: Tensor, scale: float
    ) -> list[Tensor]:
        tensors = (one.contiguous() for one in (gradient, *inputs, output, log_sum.T))
        kernel = torch.ops.aten._flash_attention_backward
        return list(kernel(*tensors, *self.sizes, 0.0, self.causal, *self.random_state, scale=scale))


def blocks_of(chunk: Chunk) -> list[Block]:
    """The causal ones come first. Queries count from the chunk's first node, and keys as in `chunk.keys`."""
    earlier, lengths = len(chunk.earlier), [added for added, _ in chunk.branches]
    bounds = [0, *accumulate(lengths)]
    blocks = [Block(slice(a, b), slice(earlier + a, earlier + b), True) for a, b in pairwise(bounds)]
    # For each key, the queries below it that are not in its own branch.
    first = np.concatenate([np.searchsorted(chunk.nodes, chunk.earlier), np.repeat(bounds[1:], lengths)])
    last = np.searchsorted(chunk.nodes, chunk.tree.subtree_ends[chunk.keys])
    changes = 1 + np.flatnonzero(np.diff(first) | np.diff(last))
    stretches = pairwise([0, *changes.tolist(), len(first)])
    shared = [Block(slice(int(first[a]), int(last[a])), slice(a, b), False) for a, b in stretches]
    return blocks + [block for block in shared if block.queries.start < block.queries.stop]


def in_levels(blocks: list[Block], device: torch.device) -> list[Level]:
    levels: list[list[Block]] = []
    for block in sorted((block for block in blocks if not block.causal), key=lambda block: block.queries.start):
        level = next((level for level in levels if level[-1].queries.stop <= block.queries.start), None)
        if level is None:
            levels.append(level := [])
        level.append(block)
    return [Level(level, device) for level in [[block for block in blocks if block.causal], *levels]]


class JoinedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float, calls: list[Blocks]
    ) -> Tensor:
        output = query.new_empty(query.shape, dtype=torch.float32)
        log_sum = output.new_empty(query.shape[:2])
        for call in calls:
            rows = call.queries
            found, its_log_sum = call.forward([query[rows], key[call.keys], value[call.keys]], scale)
            found = found.float()
            if not call.causal:
                found = torch.lerp(output[rows], found, (its_log_sum - log_sum[rows]).sigmoid()[..., None])
                its_log_sum = torch.logaddexp(log_sum[rows], its_log_sum)
            output[rows], log_sum[rows] = found, its_log_sum
        if sinks is not None:  # One more key, whose value is 0.
            output *= (log_sum - sinks).sigmoid()[..., None]
            log_sum = torch.logaddexp(log_sum, sinks.float())
        output = output.to(query.dtype)
        context.scale, context.calls = scale, calls
        context.save_for_backward(query, key, value, sinks, output, log_sum)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, sinks, output, log_sum = context.saved_tensors
        gradient = gradient.contiguous()
        totals = [torch.zeros_like(states, dtype=torch.float32) for states in (query, key, value)]
        for call in context.calls:
            rows, inputs = call.queries, [query[call.queries], key[call.keys], value[call.keys]]
            shares = call.backward(gradient[rows], inputs, output[rows], log_sum[rows], context.scale)
            for total, place, share in zip(totals, (rows, call.keys, call.keys), shares, strict=True):
                total[place] += share
        of_sinks = None
        if sinks is not None:
            of_sinks = -((sinks - log_sum).exp() * (gradient.float() * output).sum(-1)).sum(0).to(sinks.dtype)
        return *(total.to(query.dtype) for total in totals), of_sinks, None, None
