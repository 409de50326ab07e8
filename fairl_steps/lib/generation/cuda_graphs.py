"""CUDA graphs. Making one token takes a GPU less time than Python needs to launch its kernels one by one."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fairl_steps.lib.models.families import carries_state, has_experts, text_backbone


def can_use_cuda_graphs(model: PreTrainedModel) -> bool:
    """Whether a pass launches the same kernels whatever its tokens are, all on one GPU, and can be repeated."""
    varies = has_experts(model.config) or getattr(model, "is_quantized", False) or carries_state(model.config)
    devices = {weight.device for weight in text_backbone(model).parameters()}
    return not varies and len(devices) == 1 and devices.pop().type == "cuda"


class CudaGraphRunner:
    """A function of CPU tensors, recorded once for each set of shapes. Running it twice must do no harm."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device = function, device
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.recordings: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def _record(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            if not self.recordings:
                self.function(*inputs)  # What is set up on first use cannot be recorded.
            # NCCL's watchdog goes on querying the GPU from a thread of its own.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                output = self.function(*inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        return graph, inputs, output

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result lasts until the next call."""
        shapes = tuple(values.shape for values in inputs)
        if shapes not in self.recordings:
            self.recordings[shapes] = self._record([values.to(self.device) for values in inputs])
        graph, fixed, output = self.recordings[shapes]
        for place, values in zip(fixed, inputs, strict=True):
            place.copy_(values)
        graph.replay()
        return output
