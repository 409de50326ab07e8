"""Attention over a prefix tree: each node attends once, to its ancestors, through the ordinary causal kernels."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fairl_steps.lib.prefix.tree import Tree

# Transformers builds no mask for an implementation that it has no mask function for.
NAME = "fairl_delegated"


@dataclass
class Options:
    """What a layer asks of its attention."""

    scale: float
    dropout: float
    window: int | None
    softcap: float | None


class Attend(Protocol):
    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """All four tensors are [tokens, heads, head size]."""


def delegated(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **given: Any
) -> tuple[Tensor, None]:
    """Transformers' side of it: hands the work to the `attend` keyword argument of the model's call.

    It takes [1, heads, tokens, head size], and gives [1, tokens, heads, head size].
    """
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, given.get("dropout", 0.0), given.get("sliding_window"), given.get("softcap"))
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return attend(layer, query, key, value, options)[None], None


AttentionInterface.register(NAME, delegated)


class TreeAttention:
    """`kernel` is the implementation that the model was loaded with."""

    def __init__(self, tree: Tree, kernel: str, device: torch.device) -> None:
        self.kernel = kernel
        self.queries = [added for added, _ in tree.branches]
        self.keys = [len(path) for _, path in tree.branches]
        ancestors = np.concatenate([path for _, path in tree.branches])
        self.ancestors = torch.from_numpy(ancestors).to(device) if self.keys != self.queries else None
        self.masks: dict[tuple[object, ...], Tensor] = {}
        # torch's own flash attention, which needs an Ampere GPU or a later one.
        self.has_varlen = (
            kernel == "sdpa" and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        )
        if "flash" in kernel or self.has_varlen:
            self.bounds = [
                torch.tensor([0, *accumulate(n)], dtype=torch.int32, device=device) for n in (self.queries, self.keys)
            ]

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if self.ancestors is not None:
            key, value = (states.index_select(0, self.ancestors.to(key.device)) for states in (key, value))
        if "flash" in self.kernel:
            return self._flash(layer, query, key, value, options)
        size = query.shape[-1]
        fits = query.dtype != torch.float32 and size % 8 == 0 and size <= 128 and options.softcap is None
        if self.has_varlen and fits and not torch.are_deterministic_algorithms_enabled():
            return self._varlen(query, key, value, options)
        branches = zip(query.split(self.queries), key.split(self.keys), value.split(self.keys), strict=True)
        heads_first = ([states.transpose(0, 1)[None] for states in branch] for branch in branches)
        return torch.cat([self._branch(q, k, v, options)[0].transpose(0, 1) for q, k, v in heads_first])

    def _varlen(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """As `_flash`, with the kernel behind `torch.nn.attention.varlen`, whose wrapper has no dropout."""
        window = {"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}
        sizes = (*(bounds.to(query.device) for bounds in self.bounds), max(self.queries), max(self.keys))
        output: Tensor = torch.ops.aten._flash_attention_forward(
            query, key, value, *sizes, options.dropout, True, False, scale=options.scale, **window
        )[0]
        return output

    def _flash(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """One call for all branches: flash attention aligns each branch's queries with the end of its keys."""
        layer.config._attn_implementation_internal = self.kernel  # Transformers reads it to pick the flash version.
        try:
            output, _ = ALL_ATTENTION_FUNCTIONS[self.kernel](
                layer,
                *(states.transpose(0, 1)[None] for states in (query, key, value)),
                None,
                dropout=options.dropout,
                scaling=options.scale,
                sliding_window=options.window,
                softcap=options.softcap,
                cu_seq_lens_q=self.bounds[0].to(query.device),
                cu_seq_lens_k=self.bounds[1].to(query.device),
                max_length_q=max(self.queries),
                max_length_k=max(self.keys),
            )
        finally:
            layer.config._attn_implementation_internal = NAME
        return output[0]

    def _branch(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """`query` is [1, heads, added tokens, size]; `key` and `value` are [1, key heads, the path's tokens, size]."""
        added, total, groups = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
        window = options.window if options.window and options.window < total else None
        common: dict[str, Any] = {"dropout_p": options.dropout, "scale": options.scale}
        eager = self.kernel == "eager" or options.softcap is not None
        if not eager and window is None and 2 * added >= total:
            # With a short shared part, a few wasted queries cost less than a mask.
            padded = F.pad(query, (0, 0, total - added, 0)) if total > added else query
            output = F.scaled_dot_product_attention(padded, key, value, is_causal=True, enable_gqa=groups > 1, **common)
            return output[:, :, total - added :]
        if eager or query.is_cuda:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        if eager:
            scores = capped(query @ key.mT * options.scale, options.softcap) + self._mask(added, total, window, query)
            return F.dropout(scores.softmax(-1, torch.float32).to(value.dtype), options.dropout) @ value
        fused = query.is_cuda and window is None
        mask = causal_lower_right(added, total) if fused else self._mask(added, total, window, query)
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=not query.is_cuda, **common)

    def _mask(self, added: int, total: int, window: int | None, like: Tensor) -> Tensor:
        """For one branch, and shared by all layers."""
        name = (added, total, window, like.device, like.dtype)
        if name not in self.masks:
            keys = torch.arange(total, device=like.device)
            distance = keys[total - added :, None] - keys
            hidden = (distance < 0) | (distance >= (window or total))
            self.masks[name] = like.new_zeros(added, total).masked_fill(hidden, -torch.inf)
        return self.masks[name]


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap
