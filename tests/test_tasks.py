"""Rewards, loss, written answers and lm-eval as evaluations; and endpoints as models."""

import math
import time
from pathlib import Path

import pytest
import torch
import yaml
from project import sample_rows, stage
from transformers import AutoModelForCausalLM, AutoTokenizer

from fairl_steps.core.errors import Outage, UserError
from fairl_steps.lib.rewards.letters import chosen_letter


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("The answer is clearly B", "B"),
        (" C\n\nWhat comes next? A. this", "C"),
        ("b", "B"),
        ("(D) Paris", "D"),
        ("B. Vitamin A", "B"),
        ('A cat is no dog. {"answer": "D"}', "D"),
        ("A good guess is C", "C"),
        ("A is right because it purrs", "A"),
        ("<think>A or B?</think>**Answer:** (B)", "B"),
        ("My first answer was A. The final answer is D.", "D"),
        ("So \\boxed{C}.", "C"),
        ("The answer is not A but C", "C"),
        ("The answer is A or B", None),
        ("Between B and C", None),
        ("Clearly a Dog", None),
        ("E", None),
        ("", None),
    ],
)
def test_the_letter_in_a_written_answer(response, letter):
    assert chosen_letter(response) == letter


def reply_log_probs(model, prompt, reply):
    tokenizer = AutoTokenizer.from_pretrained(model)
    asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
        "input_ids"
    ]
    network = AutoModelForCausalLM.from_pretrained(model)
    if reply is None:
        ids = network.generate(torch.tensor([asked]), max_new_tokens=3, do_sample=False)[0]
    else:
        ids = torch.tensor(asked + tokenizer.encode(reply + "<|im_end|>"))
    with torch.no_grad():
        return network(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(asked) - 1 :, 0]


def test_held_out_loss_and_confidence_are_plain_transformers(project, model):
    inference = {"i": {"data": "rows", "limit": 2, "max_new_tokens": 3, "confidence": True}}
    project.run(evaluation={"e": {"task": "loss", "data": "rows", "limit": 4}}, inference=inference)
    expected = (
        -torch.cat([reply_log_probs(model, row["prompt"], row["chosen"]) for row in sample_rows(4)]).mean().item()
    )
    summary = project.read("evaluation/e/base/summary.json")
    assert (
        summary["loss"] == pytest.approx(expected, abs=1e-5)
        and summary["interval"][0] < expected < summary["interval"][1]
    )
    for line in project.read("inference/i/base/responses.jsonl"):
        assert line["confidence"] == pytest.approx(
            math.exp(reply_log_probs(model, line["prompt"], None).mean()), rel=1e-4
        )


def test_mean_reward_and_win_rate(project):
    rewards = [{"function": "rewards.py:varied", "weight": 2}, {"model": "rm", "weight": 0}]
    task = {"task": "reward", "data": "rows", "rewards": rewards, "max_new_tokens": 4}
    stages = {"s": stage("sft", learning_rate=0.01), "rm": stage("reward", max_steps=1)}
    project.run(stages=stages, evaluation={"e": task}, report=True)
    scores = {
        name: [
            2 * (sum(line["response"].encode()) % 7) / 7 for line in project.read(f"evaluation/e/{name}/samples.jsonl")
        ]
        for name in ("base", "s")
    }
    summary = project.read("evaluation/e/s/summary.json")
    assert summary["reward"] == pytest.approx(sum(scores["s"]) / 12) and summary["rewards/rm"] != 0
    outcomes = [
        (ours > theirs) + (ours == theirs) / 2 for ours, theirs in zip(scores["s"], scores["base"], strict=True)
    ]
    found = next(c for c in project.read("report/findings.json")["comparisons"] if c["model"] == "s")
    assert found["win_rate"] == pytest.approx(sum(outcomes) / 12)
    assert project.run(evaluation={"e": task | {"rewards": ["exact_match"]}}) == ["preflight", "e_base", "e_s"]


def test_a_model_that_always_writes_b_scores_the_share_of_bs(project):
    task = {"task": "mmlu", "path": project.write_mmlu(), "protocol": "generative", "shots": 1, "max_new_tokens": 3}
    project.write("rows.jsonl", [{"prompt": f"{row['prompt']}\nAnswer:", "completion": "B"} for row in sample_rows()])
    project.run(stages={"s": stage("sft", max_steps=12, learning_rate=0.02)}, evaluation={"e": task | {"chat": True}})
    samples, summary = project.read("evaluation/e/s/samples.jsonl"), project.read("evaluation/e/s/summary.json")
    assert {sample["response"] for sample in samples} == {"B"} and summary["unparsed"] == 0
    assert summary["accuracy"] == pytest.approx(sum(sample["answer"] == "B" for sample in samples) / 13)
    assert project.read("evaluation/e/base/summary.json")["unparsed"] > 0


def test_an_lm_eval_task_gives_lm_evals_own_score(project, model):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    project.write("tasks/rows.jsonl", [row | {"gold": n % 2} for n, row in enumerate(sample_rows())])
    config = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path("tasks/rows.jsonl").absolute())}},
    }
    config |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "prompt", "doc_to_target": "gold"}
    config |= {"doc_to_choice": "{{[chosen, rejected]}}", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
    project.write("tasks/mine.yaml", yaml.safe_dump(config))
    task = {"task": "lm_eval", "name": "mine", "include_path": "tasks", "metric": "acc_norm"}
    project.run(stages={"s": stage("sft", lora=True, learning_rate=0.02)}, evaluation={"e": task}, report=True)
    manager = TaskManager(include_path="tasks", include_defaults=False)
    arguments = {"pretrained": str(project.path("models/s"))}
    expected = simple_evaluate("hf", arguments, ["mine"], device="cpu", task_manager=manager, bootstrap_iters=0)
    assert project.read("evaluation/e/s/scores.json")["scores"] == [
        one["acc_norm"] for one in expected["samples"]["mine"]
    ]
    assert project.read("evaluation/e/s/summary.json")["accuracy"] == expected["results"]["mine"]["acc_norm,none"]
    assert project.read("report/findings.json")["comparisons"][0]["n"] == 12
    with pytest.raises(UserError, match="Did you mean 'acc_norm'"):
        project.run(evaluation={"e": task | {"metric": "accnorm"}})


def endpoint(api, **changes):
    return {"api": {"url": api.url, "model": "big", "api_key": "${THE_KEY}", "backoff": 0, "concurrency": 1} | changes}


def test_an_endpoint_is_retried_and_resumed_without_paying_twice(project, api, capsys):
    api.faults = {2: 429, 6: 503, 7: 500}
    with pytest.raises(Outage, match="HTTP 500, in each of 2 tries"):
        project.run(
            models=endpoint(api, retries=1), inference={"i": {"data": "rows", "models": "api", "max_new_tokens": 9}}
        )
    assert len(api.answered) == 4
    project.run(models=endpoint(api, concurrency=3))
    prompts = [row["prompt"] for row in sample_rows()]
    assert sorted(api.answered) == sorted(prompts)
    assert [line["response"] for line in project.read("inference/i/api/responses.jsonl")] == [f"{p}!" for p in prompts]
    first = {"model": "big", "messages": [{"role": "user", "content": prompts[0]}], "max_tokens": 9, "temperature": 0}
    assert api.requests[0] == first | {"path": "/v1/chat/completions", "key": "Bearer sk-hush"}
    written = b"".join(file.read_bytes() for file in Path("results").rglob("*") if file.is_file())
    assert b"sk-hush" not in written and "sk-hush" not in capsys.readouterr().err


def test_an_endpoint_keeps_to_its_rate_limit_in_an_evaluation(project, api):
    api.reply = lambda body: "I would say the answer is C."
    task = {"task": "mmlu", "path": project.write_mmlu(), "protocol": "generative", "chat": True, "models": "api"}
    started = time.monotonic()
    project.run(models=endpoint(api, requests_per_minute=1200, concurrency=8), evaluation={"e": task})
    assert all(at - started >= 0.05 * number for number, at in enumerate(sorted(api.times)))
    samples = project.read("evaluation/e/api/samples.jsonl")
    assert [sample["correct"] for sample in samples] == [sample["answer"] == "C" for sample in samples]
    assert len(api.requests) == 13 and len(api.requests[0]["messages"]) == 11


def test_what_an_endpoint_cannot_do_is_refused(project, api):
    with pytest.raises(UserError, match="can only write text"):
        project.set(models=endpoint(api), evaluation={"e": {"task": "loss", "data": "rows", "models": "api"}}).plan()
    with pytest.raises(UserError, match="looks like a secret") as refusal:
        project.set(models=endpoint(api, api_key="sk-hush"), evaluation={}).plan()
    assert "sk-hush" not in str(refusal.value)
