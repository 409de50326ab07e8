"""A longer run goes on from a shorter one's state, and ends with the weights of a run from scratch."""

import pytest
from project import METHODS, assert_same_weights, sample_rows, stage

STEADY = {"schedule": "wsd", "warmup": 2, "decay": 2}


def manifest(project, name="s"):
    return project.read(f"stages/{name}/manifest.json")


@pytest.mark.parametrize(
    ("method", "schedule", "kept"),
    [
        *((method, STEADY, 3) for method in METHODS),
        ("sft", {"schedule": "constant", "warmup": 0, "lora": {"dropout": 0.1}}, 5),
    ],
)
def test_more_steps_end_with_the_very_weights_of_a_run_from_scratch(project, method, schedule, kept):
    data = {"rows": {"path": project.write("rows.jsonl", sample_rows(30)), "validation": 3}}
    longer = {"s": stage(method, max_steps=9, **schedule)}
    project.run(store="scratch", data=data, stages=longer, export=[])
    expected, losses = project.weights("s"), [line["loss"] for line in project.read("stages/s/metrics.jsonl")]
    assert "continued_from" not in manifest(project)
    project.run(store="store", stages={"s": stage(method, max_steps=5, **schedule)})
    assert "goes on from the state" in project.set(stages=longer).cli("status")
    project.run()
    assert manifest(project)["continued_from"] == kept
    assert_same_weights(project.weights("s"), expected)
    assert [line["loss"] for line in project.read("stages/s/metrics.jsonl")] == losses


def test_a_sweep_over_lengths_shares_one_trunk_which_gc_can_delete(project):
    project.run(stages={"s": stage("sft", **STEADY, snapshot_steps=2, sweep={"max_steps": [9, 5, 7]})})
    assert [manifest(project, f"s_max_steps-{n}").get("continued_from") for n in (5, 7, 9)] == [None, 3, 5]
    assert len(list(project.path("stages/s_max_steps-9/snapshots").glob("*/model/config.json"))) == 4
    plan = project.plan()
    assert plan.job("s_max_steps-7").spec.id in plan.job("s_max_steps-9").needs
    assert "state kept for training longer" in project.cli("gc", "--delete")
    project.run(stages={"s": stage("sft", **STEADY, max_steps=11)})
    assert "continued_from" not in manifest(project)


@pytest.mark.parametrize(
    "change", [{"learning_rate": 2e-3}, {"warmup": 1}, {"seed": 1}, {"snapshots": 8}, {"decay": 7}]
)
def test_a_run_whose_first_steps_differ_starts_from_scratch(project, change):
    project.run(stages={"s": stage("sft", **STEADY, max_steps=5)}, export=[])
    project.run(stages={"s": stage("sft", **STEADY | change, max_steps=9)})
    assert "continued_from" not in manifest(project)


def test_a_forced_run_and_a_damaged_state_start_from_scratch(project):
    project.run(stages={"s": stage("sft", **STEADY, max_steps=5)}, export=[])
    project.run(forced=["s"], stages={"s": stage("sft", **STEADY, max_steps=7)})
    assert "continued_from" not in manifest(project)
    next(project.folder.glob("results/store/.scratch/trunks/*/step-5/checkpoint/trained.pt")).write_bytes(b"")
    project.run(stages={"s": stage("sft", **STEADY, max_steps=9)})
    assert "continued_from" not in manifest(project) and len(project.read("stages/s/metrics.jsonl")) == 9


def test_status_says_how_a_schedule_could_go_on(project):
    project.run(stages={"s": stage("sft")}, export=[])
    assert "Use `schedule: wsd`, with `warmup` in steps" in project.set(stages={"s": stage("sft", max_steps=8)}).cli(
        "status"
    )
