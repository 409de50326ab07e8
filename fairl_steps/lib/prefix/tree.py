"""Folds sequences into a prefix tree, and packs batches so that sequences with a common beginning stay together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Ids = Sequence[int]


def common_prefix(a: Ids, b: Ids) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:  # Comparing slices runs in C, and copies nothing into arrays.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


@dataclass
class Tree:
    """One node for each distinct (parent, token). A branch is a run of nodes that continues an earlier path."""

    tokens: np.ndarray
    positions: np.ndarray
    # For each sequence, in the order given, the node of each of its tokens.
    paths: list[np.ndarray]
    # For each branch, in node order: how many nodes it adds, and the whole path that ends with them.
    branches: list[tuple[int, np.ndarray]]

    def segments(self) -> list["Segment"]:
        """The branches, cut wherever another leaves them or a sequence ends. Parents come before their children."""
        forks = {int(path[-added - 1]) for added, path in self.branches if added < len(path)}
        last_nodes = sorted(forks | {int(path[-1]) for path in self.paths})
        segments: list[Segment] = []
        ending_at = {node: number for number, node in enumerate(last_nodes)}
        for added, path in self.branches:
            done = len(path) - added
            for end in (done + 1 + np.flatnonzero(np.isin(path[done:], last_nodes))).tolist():
                segments.append(Segment(path[done:end], path[:done], ending_at[path[done - 1]] if done else None))
                done = end
        return segments


@dataclass
class Segment:
    """Nodes that follow one another, with no fork between them."""

    nodes: np.ndarray
    ancestors: np.ndarray
    # The number of the segment that it continues.
    parent: int | None


def fold(sequences: list[list[int]]) -> Tree:
    tokens: list[int] = []
    positions: list[int] = []
    branches = []
    paths = [np.empty(0, np.int64)] * len(sequences)
    previous: list[int] = []
    path = np.empty(0, np.int64)
    # In sorted order, no earlier sequence shares more with a sequence than the one just before it.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = common_prefix(previous, sequence)
        added = len(sequence) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(len(tokens), len(tokens) + added)])
        if added:
            branches.append((added, path))
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
        previous = sequence
    return Tree(np.array(tokens, np.int64), np.array(positions, np.int64), paths, branches)


def pack_by_token_budget(
    items: list[list[list[int]]], budget: int, multiple_of: int = 1, shared: bool = True
) -> list[list[int]]:
    """Pack items, each a list of sequences that stay together, into batches of at most `budget` computed tokens.

    Returns the items' indices, in a number of batches that `multiple_of` divides; some may be empty. An item that is
    over the budget by itself gets a batch of its own. Without `shared`, a batch costs its size with padding.
    """
    longest = [max(map(len, item)) for item in items]
    order = sorted(range(len(items)), key=(lambda n: min(items[n])) if shared else longest.__getitem__)
    alone, saved = [], []
    previous: list[int] = []
    for item in (sorted(items[index]) for index in order):
        overlaps = [common_prefix(a, b) for a, b in zip([previous, *item], item, strict=False)] if shared else [0]
        alone.append(sum(map(len, item)) - sum(overlaps[1:]))
        saved.append(overlaps[0])
        previous = item[-1]

    def pack(limit: int) -> list[list[int]]:
        batches: list[list[int]] = []
        cost = rows = 0
        for rank, index in enumerate(order):
            rows += len(items[index])
            cost = cost + alone[rank] - saved[rank] if shared else rows * longest[index]
            if not batches or cost > limit:
                batches.append([])
                cost, rows = alone[rank], len(items[index])
            batches[-1].append(index)
        return batches

    count = -(-len(pack(budget)) // multiple_of) * multiple_of
    # The lowest limit that needs no more batches makes them even, so that no rank waits long for another.
    low, high = 0, budget
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if len(pack(middle)) <= count else (middle, high)
    batches = pack(high)
    return batches + [[] for _ in range(count - len(batches))]
