"""ORPO."""

from typing import TYPE_CHECKING, Literal

from fairl_steps.core.settings.base import key
from fairl_steps.core.settings.pairwise import Pairwise, log_sigmoid
from fairl_steps.core.settings.training import METHODS

if TYPE_CHECKING:
    from torch import Tensor


@METHODS.register
class Orpo(Pairwise):
    """Odds ratio preference optimisation: SFT on the chosen reply, and a push away from the rejected one."""

    learning_rates = (8e-6, 5e-5)

    method: Literal["orpo"]
    beta: float = key(0.1, "Weight of the odds ratio beside the supervised loss. The paper calls it lambda.", gt=0)

    def loss(self, chosen: "Tensor", rejected: "Tensor") -> "Tensor":
        # A reply that is certain would have infinite odds.
        odds = [side - (-side.clamp(max=-1e-7).expm1()).log() for side in (chosen, rejected)]
        return -chosen - self.beta * log_sigmoid(odds[0] - odds[1])
