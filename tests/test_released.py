"""A project that the release 225df8d ran opens whole today. `released/make.py` says how its archive was made."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml
from project import Project, assert_same_weights
from safetensors.torch import load_file

ARCHIVE = Path(__file__).with_name("released") / "225df8d.tar.xz"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The project in another folder than it was made in, and with other file times."""
    project = Project(tmp_path, "model")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    project.config = yaml.safe_load(Path("run.yaml").read_text())
    return project


def manifests():
    return {file: file.read_bytes() for file in Path("results/store").glob("*/manifest.json")}


def links():
    found = (link for link in Path("results/run").rglob("*") if link.is_symlink() and link.is_dir())
    return {str(link): link.resolve().name for link in found}


def test_a_run_computes_nothing_and_keeps_every_link(released):
    before = manifests()
    assert released.would_run() == set()
    output = released.fairl("run", "run.yaml")
    assert "mmlu (n=5)" in output and "results/run/models/dpo" in output
    assert manifests() == before and links() == json.loads(Path("links.json").read_text())


def test_every_result_is_done_and_intact(released):
    *jobs, _, total = released.cli("status").splitlines()
    assert total == f"{len(manifests()) - 1} done", "all but the rows of killed.yaml"
    assert all(line.split()[1] == "done" for line in jobs)
    assert f"of {len(manifests())} results match" in released.cli("verify")


def test_status_reads_the_stored_specs_to_say_what_an_edit_changes(released):
    output = released.cli("status", "--set", "stages.kto.beta=0.3", "--set", "evaluation.mmlu.shots=2")
    assert "beta was 0.1 and is 0.3" in output and "shots was 1 and is 2" in output


def test_every_kind_of_result_has_its_golden_fingerprint_in_an_empty_store(released):
    """If one of these changes, an upgrade would compute again what users have stored."""
    golden = {folder.name for folder in Path("results/store").glob("[a-z]*")}
    choice = released.plan().job("top").spec.id
    winner = json.loads(Path("results/store", choice, "choice.json").read_text())["id"]
    stored = released.plan()
    assert set(stored.jobs) <= golden
    assert {artifact.partition("-")[0] for artifact in stored.jobs} == {
        *("data", "questions", "sft", "dpo", "kto", "reward", "grpo", "gspo", "ppo", "choice", "merge"),
        *("inference", "scores", "evaluation", "overlap", "report", "gates"),
    }
    fresh = released.set(store="empty").plan()
    assert {artifact for artifact, job in fresh.jobs.items() if not job.provisional} <= golden and winner in fresh.jobs


def test_stored_models_answer_and_train_on(released):
    tasks = {"more": {"task": "loss", "data": "rows", "models": ["ppo", "next"]}}
    stages = released.config["stages"] | {"next": released.config["stages"]["kto"] | {"from": "dpo"}}
    ran = released.run(stages=stages, evaluation=tasks)
    assert set(ran) == {"preflight", "next", "merge_ppo", "merge_next", "more_ppo", "more_next"}
    assert released.read("evaluation/more/next/summary.json")["n"] == 3


def test_a_stored_spec_runs_by_hand(released):
    [spec] = released.path("specs").glob("prepare_sums-*.json")
    assert "reusing data-" in released.call(
        [released.step_command("prepare_sums")[0], "-m", "fairl_steps.prepare", spec]
    )


@pytest.mark.parametrize("name", ["sft", "ppo"])
def test_a_checkpoint_resumes_to_the_weights_of_an_unbroken_run(released, name, capsys):
    released.config = {"name": "killed"} | yaml.safe_load(Path("killed.yaml").read_text())
    released.run(stages={name: released.config["stages"][name]})
    assert "resuming from step 3" in capsys.readouterr().err
    assert [line["step"] for line in released.read(f"stages/{name}/metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
    # Another processor rounds differently.
    assert_same_weights(released.weights(name), load_file(f"unbroken/{name}.safetensors"), 1e-6)
