"""Keeps a frozen model in CPU memory between its uses."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fairl_steps.lib.models import hardware


@contextmanager
def on_device(model: nn.Module | None, offload: bool) -> Iterator[None]:
    if model is None or not offload:
        yield
        return
    model.to(hardware.device())
    try:
        yield
    finally:
        model.to("cpu")
