"""Samples completions from the policy, and scores them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from trl.models.utils import unwrap_model_for_generation

from fairl_steps.core.errors import Failure, UserError
from fairl_steps.core.progress import say
from fairl_steps.core.settings.rewards import wants_templated_text
from fairl_steps.core.settings.rl import Rl
from fairl_steps.lib.data.chat import Sequence
from fairl_steps.lib.data.examples import Prompt, Trajectory
from fairl_steps.lib.data.reply_parser import ReplyParser
from fairl_steps.lib.generation.backends import BuiltIn, Reply
from fairl_steps.lib.generation.next_token import Request
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.adapters import temporarily_merged
from fairl_steps.lib.rewards.base import Completion
from fairl_steps.lib.rewards.loading import load_rewards
from fairl_steps.train import sharding
from fairl_steps.train.estimates import parameters_in
from fairl_steps.train.loop import StageTrainer
from fairl_steps.train.methods import Grpo
from fairl_steps.train.setup import Setup
from fairl_steps.train.vllm_rollouts import VllmRollouts, is_corrected


class Rollouts:
    """Made before the TRL config, so that ZeRO-3 leaves the reward models whole: ranks score different texts."""

    def __init__(self, setup: Setup[Any]) -> None:
        self.setup: Setup[Rl] = setup
        spec = setup.spec
        self.stops, self.parse = setup.chat.stops, ReplyParser(setup.chat)
        self.rewards = load_rewards(spec, setup.stage.rewards, setup.budget, setup.stage.share_prefixes)

    def trl_arguments(self) -> dict[str, Any]:
        """Of TRL's work with vLLM, only the correction in its loss is used."""
        stage = self.setup.stage
        if not stage.uses_vllm:
            return {}
        if not is_corrected(stage):
            say(
                "vLLM's probabilities differ slightly from the trainer's; with these settings that is not corrected for"
            )
        arguments: dict[str, Any] = {"vllm_importance_sampling_correction": is_corrected(stage)}
        if isinstance(stage, Grpo) and stage.loss_type == "vespo":
            arguments["vllm_importance_sampling_mode"] = "token_truncate"  # TRL has no other for this loss.
        return arguments

    @cached_property
    def vllm(self) -> VllmRollouts:
        return VllmRollouts(self.setup)

    def _check_room_to_gather(self) -> None:
        needed = parameters_in(self.setup.model) * hardware.DTYPES[self.setup.precision].itemsize
        if self.setup.stage.quantize or not torch.cuda.is_available():
            return
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if any(hardware.gather(needed > free)):
            sizes = f"{needed / 2**30:.0f} GiB, and {free / 2**30:.0f} are free"
            raise UserError(
                f"the built-in sampler needs the whole policy on each GPU. That is {sizes}. Use `backend: vllm`."
            )

    @contextmanager
    def _sampler(self, trainer: StageTrainer) -> Iterator[BuiltIn]:
        """Sharded weights are gathered once, so that a rank that finishes early leaves none waiting."""
        setup, strategy = self.setup, self.setup.layout.strategy
        with ExitStack() as held:
            if strategy in ("zero3", "fsdp"):
                self._check_room_to_gather()
            if strategy == "zero3":
                held.enter_context(unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator))
            held.enter_context(trainer.policy_only())
            is_fsdp = strategy == "fsdp"
            held.enter_context(
                sharding.whole(list(trainer.model.modules())) if is_fsdp else temporarily_merged(setup.model)
            )
            held.enter_context(trainer.accelerator.autocast())
            yield BuiltIn(setup.model, setup.stage, self.stops, setup.budget)

    def _sample(self, trainer: StageTrainer, requests: list[Request], mine: range, replies: int) -> list[list[Reply]]:
        """The replies to those of the requests whose numbers are `mine`."""
        self.setup.model.eval()
        if self.setup.stage.uses_vllm:
            with trainer.policy_only():
                groups = self.vllm.generate(requests, replies, trainer.state.global_step)
            return [groups[number] for number in mine]
        with self._sampler(trainer) as sampler:
            return sampler.generate([requests[number] for number in mine], replies)

    def collect(
        self, trainer: StageTrainer, prompts: list[Prompt], replies: int, seed: tuple[int, ...]
    ) -> list[Trajectory]:
        """Each prompt's completions, with their scores. Every rank calls, and gets them all."""
        mine = range(hardware.rank(), len(prompts), hardware.world_size())
        requests = [Request(one.sequences[0].ids, (self.setup.spec.seed, *seed, n)) for n, one in enumerate(prompts)]
        rollout, completions = [], []
        for number, group in zip(mine, self._sample(trainer, requests, mine, replies), strict=True):
            for reply in group:
                request, row = requests[number], prompts[number].row
                parsed = self.parse(request.prompt, reply.ids, row.get("tools"))
                completions.append(Completion(parsed.text, row, prompts[number].chat, parsed))
                if wants_templated_text(self.setup.stage.rewards):
                    ending = reply.ids[-1:] if parsed.finished else []
                    completions[-1].framing = self.setup.chat.decode(request.prompt), self.setup.chat.decode(ending)
                sequence = Sequence.of(request.prompt, reply.ids)
                rollout.append(
                    Trajectory([sequence], number, parsed.text, parsed.finished, sampler_log_probs=reply.log_probs)
                )
        failure = None
        try:
            for trajectory, scores in zip(rollout, self.rewards(completions), strict=True):
                trajectory.scores = scores
        except Failure as error:
            failure = error
        everyone = hardware.gather((failure, rollout))
        for failure, _ in everyone:
            if failure:
                raise failure
        return sorted((one for _, theirs in everyone for one in theirs), key=lambda trajectory: trajectory.group)


def describe(rollout: list[Trajectory]) -> dict[str, float]:
    """A rollout's metrics."""
    lengths = [trajectory.trained_tokens for trajectory in rollout]
    return {name: fmean(trajectory.scores[name] for trajectory in rollout) for name in rollout[0].scores} | {
        "completions/mean_length": fmean(lengths),
        "completions/max_length": max(lengths),
        "completions/truncated": fmean(not trajectory.ended for trajectory in rollout),
    }
