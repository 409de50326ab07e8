"""vLLM as a back end: in the job's own process for inference, and through TRL for rollouts, which need new weights."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import requests as http

from fairl_steps.core.errors import Failure, Outage
from fairl_steps.core.progress import say
from fairl_steps.core.runtime.launch import free_port
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.store.locks import die_with_parent
from fairl_steps.lib.generation.backends import Reply
from fairl_steps.lib.generation.next_token import Request

if TYPE_CHECKING:
    from trl.generation.vllm_generation import VLLMGeneration

# What torchrun tells its workers would make the server join the trainers' process group.
TORCHRUN = ("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class Offline:
    def __init__(self, folder: Path, settings: Sampling, stops: list[int], **engine: object) -> None:
        from vllm import LLM

        # "vllm" keeps the model's own generation settings out.
        self.engine = LLM(model=str(folder), generation_config="vllm", enable_prefix_caching=True, **engine)
        self.settings, self.stops = settings, stops

    def generate(self, requests: list[Request], replies: int) -> list[list[Reply]]:
        from vllm import SamplingParams

        common = self.settings.model_dump(include={"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})
        common |= {"max_tokens": self.settings.max_new_tokens, "min_tokens": self.settings.min_new_tokens}
        seeds = [int(np.random.SeedSequence(request.seed).generate_state(1)[0]) for request in requests]
        outputs = self.engine.generate(
            [{"prompt_token_ids": request.prompt} for request in requests],
            [SamplingParams(n=replies, seed=seed, stop_token_ids=self.stops, **common) for seed in seeds],
            use_tqdm=False,
        )
        return [[Reply(list(reply.token_ids)) for reply in output.outputs] for output in outputs]


@dataclass
class ThroughTrl:
    """`generation` is the trainer's `VLLMGeneration`. Every rank has to call, even with no requests."""

    generation: "VLLMGeneration"

    def generate(self, requests: list[Request], replies: int) -> list[list[Reply]]:
        self.generation.sync_weights()
        prompts = [request.prompt for request in requests for _ in range(replies)]
        _, completions, log_probs, *_ = self.generation.generate(prompts, None, replies)
        flat = [
            Reply(list(ids), [float("nan") if ranked[0] is None else ranked[0] for ranked in scores])
            for ids, scores in zip(completions, log_probs or [], strict=True)
        ]
        return [flat[n : n + replies] for n in range(0, len(flat), replies)]


def server_command(folder: Path, port: int, gpus: int, options: Mapping[str, object]) -> list[str]:
    """`options` are those of `trl vllm-serve`."""
    from trl.scripts.vllm_serve import ScriptArguments, build_command

    arguments = ScriptArguments(str(folder), host="127.0.0.1", port=port, tensor_parallel_size=gpus, **options)
    # This keeps the model's own generation settings out.
    return list(build_command(arguments, ["--generation-config", "vllm"]))


@contextmanager
def serving(folder: Path, gpus: str, options: Mapping[str, object], patience: float = 1800) -> Iterator[str]:
    """Run a server on the GPUs listed, for as long as the context lasts. Gives its address."""
    port = free_port()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(TORCHRUN)}
    environment |= {"CUDA_VISIBLE_DEVICES": gpus, "VLLM_SERVER_DEV_MODE": "1"}
    command = server_command(folder, port, len(gpus.split(",")), options)
    server = subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=die_with_parent)
    address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + patience
    try:
        say(f"starting vLLM on GPU(s) {gpus}")
        while not _healthy(address):
            if server.poll() is not None:
                raise Failure(f"the vLLM server ended with status {server.returncode} as it started. The log says why.")
            if time.monotonic() > deadline:
                raise Outage(f"the vLLM server did not answer within {patience:.0f} seconds.")
            time.sleep(0.2)
        yield address
    finally:
        # The server has processes of its own, which would keep their GPU memory.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(server.pid, number)
                server.wait(15)


def _healthy(address: str) -> bool:
    try:
        return http.get(f"{address}/health", timeout=5).ok
    except http.RequestException:
        return False
