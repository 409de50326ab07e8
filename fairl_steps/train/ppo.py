"""Proximal policy optimisation, as used for RLHF: the reward comes at a completion's end, less a KL penalty per token.

With `critic: none` a token's advantage is its discounted return, standardised over the rollout, as in REINFORCE++.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairl_steps.lib.data.examples import Example
from fairl_steps.lib.prefix.forward import batch_of, replace_forward
from fairl_steps.train.advantages import gae, standardized
from fairl_steps.train.critic import Critic
from fairl_steps.train.loop import StageTrainer
from fairl_steps.train.rl import RlTrainer
from fairl_steps.train.setup import Setup


def policy_loss(log_probs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The clipped surrogate loss, and the share of tokens that the clipping holds back."""
    ratio = (log_probs - old).exp()
    free, clipped = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(free, clipped).mean(), (clipped < free).float().mean()


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    clipped = values if clip is None else old + (values - old).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean()


class PpoTrainer(RlTrainer):
    @classmethod
    def create(cls, setup: Setup) -> StageTrainer:
        trainer, policy = super().create(setup), setup.model
        if setup.stage.critic != "none":
            # As a part of the policy it is wrapped, sharded, stepped and checkpointed with it, under any strategy.
            policy.critic = Critic(setup).to(trainer.args.device)

        def forward(stock: Any, with_values: bool = False, **given: Any) -> Any:
            output = stock(**given)
            return {**output, "values": policy.critic(**given)} if with_values else output

        replace_forward(policy, forward)
        return trainer

    @property
    def has_critic(self) -> bool:
        return bool(self.setup.stage.critic != "none")

    @contextmanager
    def policy_only(self) -> Iterator[None]:
        critic = self.setup.model._modules.pop("critic", None)
        try:
            yield
        finally:
            if critic is not None:
                self.setup.model.critic = critic

    def create_optimizer(self, model: Any = None) -> Any:
        optimizer, stage = super().create_optimizer(model), self.setup.stage
        if self.has_critic:
            of_critic, groups = set(self.setup.model.critic.parameters()), []
            for group in optimizer.param_groups:
                own = {"lr": stage.critic_learning_rate or 10 * stage.peak_learning_rate}
                groups.append(group | {"params": [weight for weight in group["params"] if weight not in of_critic]})
                groups.append(group | own | {"params": [weight for weight in group["params"] if weight in of_critic]})
            optimizer.param_groups[:] = [group for group in groups if group["params"]]
        return optimizer

    def _measure(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        output = self.model_wrapped(**batch, fused_lm_head=True, with_values=self.has_critic)
        return {"old": output["log_probs"]} | ({"old_values": output["values"]} if self.has_critic else {})

    def compute_advantages(self, rollout: list[Example], rewards: np.ndarray) -> None:
        stage, scale = self.setup.stage, self.moments["returns"]
        self.add_token_values(rollout, self._measure)
        advantages, returns = [], []
        for example, reward in zip(rollout, rewards, strict=True):
            old = np.array(example.extra["old"])
            per_token = -stage.beta * (old - example.extra.get("reference", old))
            per_token[-1] += reward
            # Without `normalize_values` the scale never sees a value, and stays the identity.
            values = np.array(example.extra["old_values"]) * scale.std + scale.mean if self.has_critic else 0 * old
            advantages.append(gae(per_token, values, stage.gamma, stage.gae_lambda if self.has_critic else 1.0))
            returns.append(advantages[-1] + values)
        bounds = list(accumulate(map(len, advantages)))[:-1]
        counted = np.concatenate([[e.extra["ended"] or not stage.mask_truncated] * e.trained_tokens for e in rollout])
        all_advantages, all_returns = np.concatenate(advantages), np.concatenate(returns)
        if stage.normalize_advantages and counted.any():
            all_advantages[counted] = standardized(all_advantages[counted])
        if stage.normalize_values and counted.any():
            scale.add(all_returns[counted])
        pieces = np.split(all_advantages, bounds), np.split(scale.standardized(all_returns), bounds)
        for example, advantage, target in zip(rollout, *pieces, strict=True):
            example.extra |= {"advantages": advantage.tolist(), "returns": target.tolist()}

    def size(self, example: Example) -> int:
        return example.trained_tokens

    def method_loss(self, model: Any, examples: list[Example]) -> Tensor:
        stage, device = self.setup.stage, self.args.device
        batch = batch_of([example.sequences[0] for example in examples], self.setup.pad, device)
        output = model(**batch, fused_lm_head=True, with_values=self.has_critic)
        scored = output["label_mask"]

        def kept(name: str) -> Tensor:
            return torch.tensor([value for example in examples for value in example.extra[name]], device=device)

        log_probs, high = output["log_probs"][scored], stage.epsilon_high or stage.epsilon
        loss, clipped = policy_loss(log_probs, kept("old"), kept("advantages"), stage.epsilon, high)
        metrics = {"policy_loss": loss, "clip_ratio/region_mean": clipped, "entropy": output["entropy"][scored].mean()}
        if stage.beta:
            metrics["kl"] = (kept("old") - kept("reference")).mean()
        if self.has_critic:
            metrics["value_loss"] = value_loss(
                output["values"][scored], kept("old_values"), kept("returns"), stage.value_clip
            )
            loss = loss + stage.value_weight * metrics["value_loss"]
        for name, value in metrics.items():
            self._metrics["train"][name].append(value.item())
        return loss
