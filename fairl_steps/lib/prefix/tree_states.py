"""Recurrent layers over a prefix tree: each branch starts from its parent's state."""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairl_steps.lib.prefix.recurrence import Convolve, Scan
from fairl_steps.lib.prefix.tree import Tree

TRITON_CHUNK = 64


class TreeStates:
    """In plain torch, with the model's own functions. `keep` gets each layer's state at the end of every sequence."""

    def __init__(self, tree: Tree, keep: Callable[[Tensor], None] | None = None) -> None:
        self.tree, self.segments, self.keep = tree, tree.segments(), keep
        self.rows: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def _row(self, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """One row in which each segment follows its last ancestors: its nodes, and the place of each node's output."""
        if (reach, device) not in self.rows:
            pieces = [piece for s in self.segments for piece in (self._last(s.ancestors, reach), s.nodes)]
            is_output = np.concatenate([np.full(len(piece), number % 2) for number, piece in enumerate(pieces)])
            nodes, outputs = (
                torch.from_numpy(v).to(device) for v in (np.concatenate(pieces), np.flatnonzero(is_output))
            )
            self.rows[reach, device] = nodes, outputs
        return self.rows[reach, device]

    def _last(self, path: np.ndarray, count: int) -> np.ndarray:
        """A path's last nodes. Before its first stands one more node, whose inputs are 0."""
        return np.concatenate([np.full(count, len(self.tree.tokens)), path])[len(path) :]

    def convolve(self, convolve: Convolve, inputs: Tensor, reach: int) -> Tensor:
        inputs = F.pad(inputs, (0, 1))
        if self.keep:
            last = torch.from_numpy(np.stack([self._last(path, reach) for path in self.tree.paths]))
            self.keep(inputs[0, :, last].transpose(0, 1))  # [sequences, channels, reach]
        nodes, outputs = self._row(reach, inputs.device)
        return convolve(inputs.index_select(2, nodes)).index_select(2, outputs)

    def scan(self, many_tokens: Scan, one_token: Scan, inputs: list[Tensor]) -> Tensor:
        lengths = [len(segment.nodes) for segment in self.segments]
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for segment, *pieces in zip(self.segments, *(values.split(lengths, 1) for values in inputs), strict=True):
            output, state = many_tokens(pieces, None if segment.parent is None else states[segment.parent])
            outputs.append(output)
            states.append(state)
        if self.keep:
            by_last_node = {segment.nodes[-1]: state for segment, state in zip(self.segments, states, strict=True)}
            self.keep(torch.cat([by_last_node[path[-1]] for path in self.tree.paths]))
        return torch.cat(outputs, 1)


def triton_arguments(tree: Tree, device: torch.device) -> dict[str, object]:
    """The tree as TRL's kernels take it."""
    segments = tree.segments()
    depths: list[int] = []
    for segment in segments:
        depths.append(0 if segment.parent is None else depths[segment.parent] + 1)
    lengths = [len(segment.nodes) for segment in segments]
    indices = {
        "tree_cu_seqlens_q": [0, *accumulate(lengths)],
        "tree_segment_parents": [-1 if segment.parent is None else segment.parent for segment in segments],
        "tree_segment_depths": depths,
    }
    return {
        **{name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in indices.items()},
        "tree_level_sizes": [count for _, count in sorted(Counter(depths).items())],
        "tree_n_chunks": sum(-(-length // TRITON_CHUNK) for length in lengths),
    }
