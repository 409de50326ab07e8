"""The Python API, which `fairl_steps` itself offers. The commands are thin calls to it."""

from fairl_steps.api.comparing import compare
from fairl_steps.api.experiment import Experiment, load
from fairl_steps.api.reproducing import reproduce
from fairl_steps.core.errors import Failure

__all__ = ["Experiment", "Failure", "compare", "load", "reproduce"]
