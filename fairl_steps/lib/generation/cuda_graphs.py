"""CUDA graphs. Making one token takes a GPU less time than Python needs to launch its kernels one by one."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel


def can_use_cuda_graphs(model: PreTrainedModel) -> bool:
    """Whether a pass launches the same kernels whatever its tokens are, and all on one GPU."""
    routed = hasattr(model.config, "output_router_logits") or getattr(model, "is_quantized", False)
    return bool(model.device.type == "cuda" and not routed and len({w.device for w in model.parameters()}) == 1)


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
