"""The two sides of MFU: the arithmetic that tokens need, and the rate at which this device can do it."""

import time
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.fused_ops import project
from fairl_steps.lib.prefix.obstacles import has_sliding_window


def now() -> float:
    """Seconds, once the GPU has done what it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.no_grad()
def matmul_rate(dtype: torch.dtype, size: int) -> float:
    """Operations per second in products of squares: the best of a few tries, in the quicker of torch's libraries."""
    device = hardware.device()
    square = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))
    times = []
    for product in [torch.nn.functional.linear, project] * 3:
        started = now()
        product(square, square, None)
        times.append(now() - started)
    return 2 * size**3 / min(times)


@dataclass
class Cost:
    """The operations of a forward pass."""

    config: PreTrainedConfig
    # Of the layers, without the experts that a token is not sent to.
    active_weights: float

    def of_weights(self, tokens: int, scored: int) -> float:
        """`scored` tokens also go through the output head."""
        return 2 * (tokens * self.active_weights + scored * self.config.hidden_size * self.config.vocab_size)

    def of_attention(self, positions: list[range]) -> float:
        config = self.config
        usual = "sliding_attention" if has_sliding_window(config) else "full_attention"
        kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
        window = config.sliding_window if "sliding_attention" in kinds else 0

        def pairs(run: range, reach: int) -> float:
            near = range(run.start, min(run.stop, reach))
            return len(near) * (near.start + near.stop + 1) / 2 + (len(run) - len(near)) * reach

        full = kinds.count("full_attention") + kinds.count("hybrid")
        total = sum(
            full * pairs(run, run.stop) + kinds.count("sliding_attention") * pairs(run, window) for run in positions
        )
        heads = getattr(config, "num_attention_heads", 0)
        return 4 * total * (heads * (getattr(config, "head_dim", None) or 0) or config.hidden_size)
