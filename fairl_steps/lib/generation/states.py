"""The sampler's states of recurrent layers: one for each reply, which begins as its prompt's."""

import torch
from torch import Tensor

from fairl_steps.lib.prefix.recurrence import Convolve, Scan


class States:
    """A pass reaches its layers in a fixed order, so their states are kept in that order."""

    def __init__(self, slots: int, replies: int) -> None:
        self.slots, self.replies = slots, replies
        # For each convolution and scan: [slots * replies, ...].
        self.states: list[Tensor] = []

    def begin(self, slot: Tensor, reply: Tensor | int = 0) -> None:
        """Before a pass: the slot of each of its prompts, or the slot and number of each of its replies."""
        self.rows, self.reached = slot * self.replies + reply, 0

    def _next(self) -> tuple[Tensor, Tensor]:
        self.reached += 1
        states = self.states[self.reached - 1]
        return states, self.rows.to(states.device)

    def store_prompts(self, ends: Tensor) -> None:
        """`ends` is [prompts, ...]."""
        if self.reached == len(self.states):
            self.states.append(ends.new_zeros(self.slots * self.replies, *ends.shape[1:]))
        states, rows = self._next()
        states.unflatten(0, (self.slots, self.replies))[rows // self.replies] = ends[:, None]

    def convolve(self, convolve: Convolve, inputs: Tensor, reach: int) -> Tensor:
        states, rows = self._next()
        windows = torch.cat([states[rows], inputs.transpose(0, 2)], 2)  # [replies, channels, reach + 1]
        states[rows] = windows[:, :, 1:]
        return convolve(windows)[:, :, -1:].transpose(0, 2)

    def scan(self, many_tokens: Scan, one_token: Scan, inputs: list[Tensor]) -> Tensor:
        states, rows = self._next()
        output, states[rows] = one_token([values.transpose(0, 1) for values in inputs], states[rows])
        return output.transpose(0, 1)
