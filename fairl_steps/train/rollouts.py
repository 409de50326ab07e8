"""Samples completions from the policy, and scores them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any

from trl.models.utils import unwrap_model_for_generation

from fairl_steps.core.errors import Failure
from fairl_steps.core.progress import say
from fairl_steps.core.runtime.launch import free_port
from fairl_steps.core.settings.rewards import wants_templated_text
from fairl_steps.core.settings.rl import Rl
from fairl_steps.lib.data.chat import Sequence
from fairl_steps.lib.data.examples import Prompt, Trajectory
from fairl_steps.lib.data.reply_parser import ReplyParser
from fairl_steps.lib.generation import vllm
from fairl_steps.lib.generation.backends import Backend, BuiltIn
from fairl_steps.lib.generation.next_token import Request
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.adapters import temporarily_merged
from fairl_steps.lib.models.loading import plain_folder
from fairl_steps.lib.rewards.base import Completion
from fairl_steps.lib.rewards.loading import load_rewards
from fairl_steps.train.loop import StageTrainer
from fairl_steps.train.methods import Grpo
from fairl_steps.train.setup import Setup


class Rollouts:
    """Made before the TRL config, so that ZeRO-3 leaves the reward models whole: ranks score different texts."""

    def __init__(self, setup: Setup[Any]) -> None:
        self.setup: Setup[Rl] = setup
        spec = setup.spec
        self.stops, self.parse = setup.chat.stops, ReplyParser(setup.chat)
        self.rewards = load_rewards(spec, setup.stage.rewards, setup.budget, setup.stage.share_prefixes)

    def vllm_arguments(self, running: ExitStack) -> dict[str, Any]:
        """TRL's arguments for vLLM. Starts its server, if it has GPUs of its own, for as long as `running` lasts."""
        setup, stage = self.setup, self.setup.stage
        if stage.backend != "vllm":
            return {}
        filtered = stage.top_p < 1 or stage.top_k or stage.min_p or stage.repetition_penalty != 1
        corrected = isinstance(stage, Grpo) and not filtered
        if not corrected:
            say(
                "vLLM's probabilities differ slightly from the trainer's; with these settings that is not corrected for"
            )
        arguments = {
            "use_vllm": True,
            "vllm_max_model_length": stage.max_length,
            "vllm_importance_sampling_correction": corrected,
            "generation_kwargs": {"min_tokens": stage.min_new_tokens, "stop_token_ids": self.stops},
            **stage.model_dump(include={"top_p", "top_k", "min_p", "repetition_penalty"}),
        }
        if isinstance(stage, Grpo) and stage.loss_type == "vespo":
            arguments["vllm_importance_sampling_mode"] = "token_truncate"  # TRL has no other for this loss.
        if not setup.layout.rollout_gpus:
            return arguments | {"vllm_mode": "colocate"}
        if hardware.rank() == 0:  # The only rank that talks to the server.
            model = plain_folder(setup.spec.start, setup.spec.store)
            options = {"max_model_len": stage.max_length, "trust_remote_code": setup.spec.start.root.trust_remote_code}
            server = vllm.serving(model, os.environ["FAIRL_ROLLOUT_GPUS"], options)
            arguments |= {"vllm_server_base_url": running.enter_context(server), "vllm_group_port": free_port()}
        return arguments | {"vllm_mode": "server"}

    @contextmanager
    def _backend(self, trainer: StageTrainer) -> Iterator[Backend]:
        setup = self.setup
        setup.model.eval()
        with ExitStack() as held:
            if setup.stage.backend == "vllm":
                held.enter_context(trainer.policy_only())
                yield vllm.ThroughTrl(trainer.vllm_generation)
                return
            # Under ZeRO-3 this gathers the weights once, so that a rank that finishes early leaves none waiting.
            if setup.layout.strategy == "zero3":
                held.enter_context(unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator))
            held.enter_context(trainer.policy_only())
            held.enter_context(temporarily_merged(setup.model))
            held.enter_context(trainer.accelerator.autocast())
            yield BuiltIn(setup.model, setup.stage, self.stops, setup.budget)

    def collect(
        self, trainer: StageTrainer, prompts: list[Prompt], replies: int, seed: tuple[int, ...]
    ) -> list[Trajectory]:
        """Each prompt's completions, with their scores. Every rank calls, and gets them all."""
        mine = range(hardware.rank(), len(prompts), hardware.world_size())
        requests = [Request(prompts[n].sequences[0].ids, (self.setup.spec.seed, *seed, n)) for n in mine]
        with self._backend(trainer) as backend:
            groups = backend.generate(requests, replies)
        rollout, completions = [], []
        for number, request, group in zip(mine, requests, groups, strict=True):
            for reply in group:
                row = prompts[number].row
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
