"""The output head at scored positions: log-probabilities and their statistics, without holding every logit."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import maybe_gather_lm_head_ctx

from fairl_steps.lib.models.families import logit_transform
from fairl_steps.lib.models.fused_ops import capped, project

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
LOGITS_AT_ONCE = 2**23


def all_logits(model: PreTrainedModel, states: Tensor) -> Tensor:
    """[tokens, hidden size] to [tokens, vocabulary]."""
    scale, softcap = logit_transform(model.config)
    logits = model.get_output_embeddings()(states).to(states.device)
    return capped(logits if scale == 1 else logits * scale, softcap)


@dataclass
class Head:
    weight: Tensor
    bias: Tensor | None
    temperature: float
    scale: float
    softcap: float | None
    outputs: tuple[str, ...]

    def in_tiles(self, states: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """TRL's head, which has Triton kernels and every gradient. Its backward pass computes the logits again."""
        # A GPU needs wide tiles to be busy, and a CPU narrow ones to stay in its cache.
        width = 16384 if states.is_cuda else 4096
        transform = (self.temperature, width, self.softcap, self.scale)
        values = ChunkedLogProbFunction.apply(
            states, self.weight, self.bias, targets, *transform, self.outputs, None, None
        )
        return tuple(values[: len(OUTPUTS)])


class InOnePass(torch.autograd.Function):
    """For a frozen head on a CPU. It finds each state's gradient along with its value, so no logit is made twice."""

    @staticmethod
    def forward(context: Any, states: Tensor, targets: Tensor, head: Head, learning: bool) -> tuple[Tensor | None, ...]:
        factor, rows = head.scale / head.temperature, max(64, LOGITS_AT_ONCE // len(head.weight))
        found, hidden_grads = [], []
        for some, target in zip((states * factor).split(rows), targets.split(rows), strict=True):
            logits = project(some, head.weight, None)
            probs = logits.softmax(-1)
            top, best = logits.max(-1, keepdim=True)
            log_total = (top - probs.gather(1, best).log())[:, 0]
            values = {"log_probs": logits.gather(1, target[:, None])[:, 0] - log_total, "is_top1": best[:, 0] == target}
            if "mean_logits" in head.outputs:
                values["mean_logits"] = logits.mean(-1)
            if "log_sum_sq_probs" in head.outputs:
                values["log_sum_sq_probs"] = 2 * probs.norm(dim=-1).log()
            if "entropy" in head.outputs:
                values["entropy"] = log_total - logits.mul_(probs).sum(-1)
            if learning:
                hidden_grads.append((head.weight[target] - project(probs, head.weight.T, None)) * factor)
            found.append(values)
        if learning:
            context.head = head
            context.set_materialize_grads(False)
            context.save_for_backward(states, targets, torch.cat(hidden_grads))
        return tuple(torch.cat([values[name] for values in found]) if name in found[0] else None for name in OUTPUTS)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        states, targets, hidden_grads = context.saved_tensors
        wanted = {n: gradient for n, gradient in enumerate(gradients) if gradient is not None}
        if wanted.keys() == {0}:
            return wanted[0][:, None] * hidden_grads, None, None, None
        with torch.enable_grad():  # The loss has an entropy term.
            values = context.head.in_tiles(states := states.detach().requires_grad_(), targets)
            (gradient,) = torch.autograd.grad([values[n] for n in wanted], states, list(wanted.values()))
        return gradient, None, None, None


def score_tokens(
    model: PreTrainedModel, states: Tensor, targets: Tensor, temperature: float, outputs: tuple[str, ...]
) -> dict[str, Tensor]:
    """`states` is [tokens, hidden size] and `targets` [tokens]. Gives each of the `outputs` by name, as [tokens]."""
    layer = model.get_output_embeddings()
    with maybe_gather_lm_head_ctx(layer.weight, layer.bias):
        # Tensor parallelism shards the head.
        weight, bias = (w.full_tensor() if isinstance(w, DTensor) else w for w in (layer.weight, layer.bias))
        head = Head(weight, bias, temperature, *logit_transform(model.config), outputs)
        states, targets = states.to(weight.device), targets.to(weight.device).contiguous()
        learning = torch.is_grad_enabled()
        plain = weight.is_cpu and weight.dtype == states.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if plain and bias is None and head.softcap is None and not (learning and weight.requires_grad):
            values: tuple[Tensor, ...] = InOnePass.apply(states, targets, head, learning)
        else:
            values = head.in_tiles(states, targets)
    return {name: value for name, value in zip(OUTPUTS, values, strict=True) if name in outputs}
