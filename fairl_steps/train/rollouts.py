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
from fairl_steps.lib.data.chat import Sequence
from fairl_steps.lib.data.examples import Example
from fairl_steps.lib.generation import vllm
from fairl_steps.lib.generation.backends import Backend, BuiltIn
from fairl_steps.lib.generation.next_token import Request
from fairl_steps.lib.models import hardware
from fairl_steps.lib.models.adapters import temporarily_merged
from fairl_steps.lib.models.loading import plain_folder, stop_tokens
from fairl_steps.lib.rewards.base import Completion
from fairl_steps.lib.rewards.loading import load_rewards
from fairl_steps.train.setup import Setup


class Rollouts:
    """Made before the TRL config, so that ZeRO-3 leaves the reward models whole: ranks score different texts."""

    def __init__(self, setup: Setup) -> None:
        self.setup, spec = setup, setup.spec
        self.stops = stop_tokens(spec.trained, setup.chat)
        self.rewards = load_rewards(spec, setup.stage.rewards, setup.budget, setup.stage.share_prefixes)

    def vllm_arguments(self, running: ExitStack) -> dict[str, Any]:
        """TRL's arguments for vLLM. Starts its server, if it has GPUs of its own, for as long as `running` lasts."""
        setup, stage = self.setup, self.setup.stage
        if stage.backend != "vllm":
            return {}
        filtered = stage.top_p < 1 or stage.top_k or stage.min_p or stage.repetition_penalty != 1
        corrected = stage.method != "ppo" and not filtered
        if not corrected:
            say(
                "vLLM's probabilities differ slightly from the trainer's; with these settings that is not corrected for"
            )
        arguments = {
            "use_vllm": True,
            "vllm_max_model_length": stage.max_length,
            "vllm_importance_sampling_correction": corrected,
            "generation_kwargs": {"min_tokens": stage.min_new_tokens, "stop_token_ids": self.stops},
            **{name: getattr(stage, name) for name in ("top_p", "top_k", "min_p", "repetition_penalty")},
        }
        if getattr(stage, "loss_type", None) == "vespo":
            arguments["vllm_importance_sampling_mode"] = "token_truncate"  # TRL has no other for this loss.
        if not setup.layout.rollout_gpus:
            return arguments | {"vllm_mode": "colocate"}
        if hardware.rank() == 0:  # The only rank that talks to the server.
            options = [
                "--max-model-len",
                str(stage.max_length),
                *["--trust-remote-code"] * setup.spec.start.root.trust_remote_code,
            ]
            server = vllm.serving(
                plain_folder(setup.spec.start, setup.spec.store), os.environ["FAIRL_ROLLOUT_GPUS"], options
            )
            arguments |= {"vllm_server_base_url": running.enter_context(server), "vllm_group_port": free_port()}
        return arguments | {"vllm_mode": "server"}

    @contextmanager
    def _backend(self, trainer: Any) -> Iterator[Backend]:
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

    def collect(self, trainer: Any, prompts: list[Example], replies: int, seed: tuple[int, ...]) -> list[Example]:
        """Each prompt's completions, one example each, with their `scores`. Every rank calls, and gets them all."""
        mine = range(hardware.rank(), len(prompts), hardware.world_size())
        requests = [Request(prompts[n].sequences[0].ids, (self.setup.spec.seed, *seed, n)) for n in mine]
        with self._backend(trainer) as backend:
            groups = backend.generate(requests, replies)
        examples, completions = [], []
        for number, request, group in zip(mine, requests, groups, strict=True):
            for reply in group:
                ended = reply.ids[-1] in self.stops
                text, source = self.setup.chat.decode(reply.ids[:-1] if ended else reply.ids), prompts[number].extra
                completions.append(Completion(text, source["row"], source["chat"]))
                extra = {"group": number, "text": text, "ended": ended, "sampled": reply.log_probs}
                examples.append(Example([Sequence.of(request.prompt, reply.ids)], extra))
        failure = None
        try:
            for example, scores in zip(examples, self.rewards(completions), strict=True):
                example.extra["scores"] = scores
        except Failure as error:
            failure = error
        everyone = hardware.gather((failure, examples))
        for failure, _ in everyone:
            if failure:
                raise failure
        return sorted(
            (example for _, theirs in everyone for example in theirs), key=lambda example: example.extra["group"]
        )


def describe(rollout: list[Example]) -> dict[str, float]:
    """A rollout's metrics."""
    lengths = [example.trained_tokens for example in rollout]
    return {
        name: fmean(example.extra["scores"][name] for example in rollout) for name in rollout[0].extra["scores"]
    } | {
        "completions/mean_length": fmean(lengths),
        "completions/max_length": max(lengths),
        "completions/truncated": fmean(not example.extra["ended"] for example in rollout),
    }
