"""SimPO."""

from typing import TYPE_CHECKING, Literal

from fairl_steps.core.settings.base import key
from fairl_steps.core.settings.pairwise import Pairwise, log_sigmoid
from fairl_steps.core.settings.training import METHODS

if TYPE_CHECKING:
    from torch import Tensor


@METHODS.register
class Simpo(Pairwise):
    """Simple preference optimisation: a reply's reward is its mean log-probability."""

    learning_rates = (6e-7, 1e-5)

    method: Literal["simpo"]
    beta: float = key(2.0, "The factor of that reward.", gt=0)
    gamma: float = key(0.5, "The margin by which the chosen reply's reward is to lead.", ge=0)

    def loss(self, chosen: "Tensor", rejected: "Tensor") -> "Tensor":
        return -log_sigmoid(self.beta * (chosen - rejected) - self.gamma)
