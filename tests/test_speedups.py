"""The shortcuts that save time give the results of the long way."""

import sys

import pytest
import torch
from project import ROOT, SHARED, assert_same_weights, needs_real_data, stage
from tiny import save_model

from fairl_steps.models.head import OUTPUTS, Head, InOnePass
from fairl_steps.train.dpo import Dpo
from fairl_steps.train.grpo import Grpo


@pytest.mark.parametrize("names", [["log_probs"], ["log_probs", "entropy"]])
def test_the_head_in_one_pass_is_a_plain_softmax(names):
    torch.manual_seed(0)
    weight, targets, factors = torch.randn(2100, 32), torch.randint(2100, [9]), torch.randn(9)
    ours, plain = (torch.randn(9, 32, generator=torch.manual_seed(1), requires_grad=True) for _ in range(2))
    found = dict(
        zip(OUTPUTS, InOnePass.apply(ours, targets, Head(weight, None, 0.7, 1, None, OUTPUTS), True), strict=True)
    )
    log_probs = (plain @ weight.T / 0.7).log_softmax(-1)
    expected = {"log_probs": log_probs[range(9), targets], "entropy": -(log_probs.exp() * log_probs).sum(-1)}
    for values in (found, expected):
        sum(values[name] @ factors for name in names).backward()
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.grad, plain.grad, atol=1e-3, rtol=1e-4)


def test_streamlined_layers_train_as_stock_ones_do(project):
    """Only layers of this size take the other kernels."""
    project.config["model"] = save_model(
        "wide", hidden_size=256, intermediate_size=256, num_hidden_layers=1, initializer_range=0.03
    )
    lines = []
    for shared in (True, False):
        project.run(
            store=f"store-{shared}", export=[], stages={"s": stage("sft", lora={"alpha": 5}, share_prefixes=shared)}
        )
        lines.append([line[name] for line in project.read("stages/s/metrics.jsonl") for name in ("loss", "grad_norm")])
    assert lines[0] == pytest.approx(lines[1], rel=1e-3)


def test_the_reference_sees_each_pair_once(project, monkeypatch):
    seen, compute = [], Dpo.compute_ref_log_probs
    monkeypatch.setattr(
        Dpo,
        "compute_ref_log_probs",
        lambda self, model, batch: (seen.append(len(batch["input_ids"]) // 2), compute(self, model, batch))[1],
    )
    project.run(stages={"s": stage("dpo", max_steps=9)}, export=[])
    assert sum(seen) == 12


def test_leaving_out_groups_without_advantage_changes_no_weight(project, monkeypatch):
    project.write(
        "rewards.py",
        "def varied(prompts, texts):\n    return [sum(t.encode()) % 7 * (len(p) % 2) for p, t in zip(prompts, texts)]",
    )
    project.run(stages={"s": stage("grpo", beta=0, max_steps=2, adam_epsilon=1e-3)}, export=[])
    skipping = project.weights("s")
    assert 0 < project.read("stages/s/metrics.jsonl")[0]["flat_groups"] < 1
    monkeypatch.setattr(Grpo, "has_gradient", lambda *_: True)
    project.run(store="whole")
    assert_same_weights(project.weights("s"), skipping, 1e-6)


@needs_real_data
def test_a_benchmark_runs_and_agrees_with_its_peer(project):
    tiny = save_model("tiny", max_position_embeddings=8192)
    options = ["--model", tiny, "--data", SHARED, "--rounds", "1", "--steady-only"]
    output = project.call([sys.executable, "-m", "benchmarks", "reward", *options], PYTHONPATH=str(ROOT))
    assert "results agree" in output
