"""Optimizers of several kinds, or with several learning rates, as the one that the trainer takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer
from transformers import PreTrainedModel

from fairl_steps.lib.models.by_layer import layers_of


def split_groups(
    optimizer: Optimizer, chosen: set[nn.Parameter], own: Callable[[dict[str, Any]], dict[str, Any]]
) -> None:
    """Moves some weights into groups of their own. `own` gives what differs from the group that they leave."""
    groups = []
    for group in optimizer.param_groups:
        groups.append(group | {"params": [weight for weight in group["params"] if weight not in chosen]})
        groups.append(group | own(group) | {"params": [weight for weight in group["params"] if weight in chosen]})
    optimizer.param_groups[:] = [group for group in groups if group["params"]]


class MuonWithAdamW(Optimizer):
    """torch's Muon for the layers' matrices, and its AdamW for the rest. Both work on this one's groups and state."""

    def __init__(self, adamw: Optimizer, model: PreTrainedModel) -> None:
        stand_in = [torch.zeros(1, 1)]
        # Scaled so that its updates are as large as AdamW's, and one learning rate serves both.
        self.parts = {"muon": Muon(stand_in, adjust_lr_fn="match_rms_adamw"), "adamw": AdamW(stand_in)}
        super().__init__([group | {"kind": "adamw"} for group in adamw.param_groups], adamw.defaults)
        matrices = {weight for layer in layers_of(model).values() for weight in layer.parameters() if weight.ndim == 2}
        shared = ("lr", "weight_decay")
        split_groups(
            self, matrices, lambda group: self.parts["muon"].defaults | {"kind": "muon"} | {k: group[k] for k in shared}
        )

    def step(self, closure: Callable[[], Tensor] | None = None) -> None:  # type: ignore[override]
        for kind, part in self.parts.items():
            part.param_groups, part.state = [group for group in self.param_groups if group["kind"] == kind], self.state
            part.step()
