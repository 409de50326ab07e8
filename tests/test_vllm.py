"""vLLM needs a GPU, so here its server is a stand-in, and TRL's side of it a mock with the real signatures."""

import os
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import requests
from project import stage, wait_for
from trl.generation.vllm_generation import VLLMGeneration

from fairl_steps.core.errors import Failure, Outage, UserError
from fairl_steps.core.runtime.layout import fit
from fairl_steps.lib.generation import vllm
from fairl_steps.preflight import step as preflight

STAND_IN = """
import http.server, os, subprocess, sys, time
mode = os.environ["MODE"]
helper = subprocess.Popen(["sleep", "600"])
open("pids", "w").write(f"{os.getpid()} {helper.pid}")
if mode == "crash":
    sys.exit(3)
time.sleep(600 if mode == "hang" else 0.3)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{os.environ['CUDA_VISIBLE_DEVICES']} {os.environ.get('MASTER_PORT')}".encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(("mode", "error"), [("fine", ZeroDivisionError), ("crash", Failure), ("hang", Outage)])
def test_the_server_never_outlives_its_job(project, monkeypatch, mode, error):
    project.write("vllm/entrypoints/cli/main.py", STAND_IN)
    for name, value in {"MODE": mode, "MASTER_PORT": "1", "PYTHONPATH": os.getcwd()}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error), vllm.serving(Path("model"), "6,7", {}, patience=3 if mode == "hang" else 60) as address:
        assert requests.get(f"{address}/health").text == "6,7 None"
        raise ZeroDivisionError
    wait_for(lambda: not any(map(alive, Path("pids").read_text().split())), 10)


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_rollouts_go_through_trl_with_fresh_weights(project, monkeypatch, method):
    generation, calls = create_autospec(VLLMGeneration), []
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", generation)
    monkeypatch.setattr(preflight, "missing_packages", lambda _: [])

    def sync():
        calls.append("sync")
        assert not any("critic" in name for name, _ in generation.call_args.kwargs["model"].named_parameters())

    def generate(prompts, images, num_generations):
        calls.append("generate")
        assert all(prompts[n] == prompts[n - n % num_generations] for n in range(len(prompts)))
        return prompts, [[40 + n, 3] for n in range(len(prompts))], [[[-6.0], [-6.0]]] * len(prompts), None, None

    generation.return_value.sync_weights.side_effect, generation.return_value.generate.side_effect = sync, generate
    project.run(stages={"s": stage(method, backend="vllm", min_new_tokens=1, temperature=0.9)})
    assert calls == ["sync", "generate"] * 2
    given = generation.call_args.kwargs
    assert (
        given.items()
        >= {
            "mode": "colocate",
            "temperature": 0.9,
            "generation_kwargs": {"min_tokens": 1, "stop_token_ids": [3]},
        }.items()
    )
    first = project.read("stages/s/metrics.jsonl")[0]
    assert first["grad_norm"] > 0 and ("sampling/importance_sampling_ratio/mean" in first) == (method == "grpo")


def test_rollout_gpus_are_set_aside_on_the_first_node(project, monkeypatch):
    project.set(stages={"s": stage("grpo", backend="vllm", resources={"gpus": 8, "nodes": 2, "rollout_gpus": 2})})
    spec = project.plan().job("s").spec.model_copy(update={"site": Path("site.yaml")})
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("FAIRL_DEADLINE", "1")
    from fairl_steps.core.runtime import node

    started = []
    monkeypatch.setattr(
        os,
        "execv",
        lambda _, words: started.append(
            (words[5], os.environ["CUDA_VISIBLE_DEVICES"], os.environ["FAIRL_ROLLOUT_GPUS"])
        ),
    )
    monkeypatch.setattr("sys.argv", ["node", "host", "1"])
    for rank in "01":
        for name, value in {
            "SLURM_PROCID": rank,
            "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
            "FAIRL_ROLLOUT_GPUS": "",
            "FAIRL_LAYOUT": fit(spec).model_dump_json(),
        }.items():
            monkeypatch.setenv(name, value)
        node.main()
    assert started == [("--nproc-per-node=6", "0,1,2,3,4,5", "6,7"), ("--nproc-per-node=8", "0,1,2,3,4,5,6,7", "")]
    assert fit(spec).world_size == 14


def test_a_missing_package_is_named_before_any_job_starts(project, monkeypatch):
    monkeypatch.setattr("fairl_steps.core.runtime.packages.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"`backend: vllm` needs vllm.*pip install"):
        project.run(inference={"i": {"data": "rows", "backend": "vllm"}})
