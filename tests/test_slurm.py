"""`snakemake --profile slurm all` on a real Slurm cluster of two nodes, which each test starts for itself."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from project import ROOT, assert_same_weights, before_step, hooks, require_installed, stage, wait_for
from test_workflow import start

from fairl_steps.core.executors.retries import Attempts
from fairl_steps.core.executors.slurm import Slurm
from fairl_steps.core.files import write_json
from fairl_steps.core.runtime.launch import command
from fairl_steps.core.runtime.layout import Layout
from fairl_steps.core.workflow.adapter import Retries

pytestmark = pytest.mark.slow

SITE = """
partition: gpu
cpu_partition: cpu
gpu_type: toy
setup: [export FROM_SETUP=1]
env: {FROM_ENV: 1, OMP_NUM_THREADS: 1}
container: env FROM_CONTAINER=1
"""
STEADY = {"max_steps": 8, "learning_rate": 0.02, "adam_epsilon": 1.0}


def on_cluster(test):
    """Runs the test in a second pytest, inside the cluster's namespaces."""

    @functools.wraps(test)
    def outside_or_inside(project):
        if "INSIDE_CLUSTER" in os.environ:
            shutil.copytree(ROOT / "profiles" / "slurm", "slurm")
            project.write("slurm/site.yaml", SITE)
            return test(project)
        require_installed(os.geteuid() == 0 and shutil.which("sbatch"), "root and Slurm; see tests/cluster/with-slurm")
        inner = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            f"{__file__}::{test.__name__}",
            f"--basetemp={project.folder.parent}/inner",
        ]
        project.call([str(ROOT / "tests" / "cluster" / "with-slurm"), *inner], INSIDE_CLUSTER="1")

    return outside_or_inside


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def jobs_of(rule):
    lines = slurm("squeue", "--noheader", "--states=all", "--sort=i", "--format=%k %i").splitlines()
    return [line.split()[1] for line in lines if line.startswith(f"rule_{rule} ")]


def pausing(project, when):
    """Training jobs record their steps, and where `when` holds wait once, until they are signalled or released."""
    code = (
        "name = self.setup.spec.name; mark = Path(f'{name}-{step}'); first = os.environ.get('RANK', '0') == '0'\n"
        "    assert all(os.environ[f'FROM_{place}'] for place in ('SETUP', 'ENV', 'CONTAINER'))\n"
        "    first and open(f'{name}.steps', 'a').write(f'{step} ')\n"
        f"    if first and ({when}) and not mark.exists():\n"
        "        mark.touch()\n"
        "        while not self.asked_to_stop and not Path('release').exists(): time.sleep(0.05)"
    )
    return hooks(project, before_step(code))


def finish(run, project):
    output = run.communicate(timeout=900)[0]
    assert run.returncode == 0, output[-5000:] + project.logs()[-5000:]
    return output


@on_cluster
def test_the_whole_pipeline_survives_a_cancel_a_requeue_and_a_time_limit(project):
    stages = {"sft": stage("sft", lora={"r": 4}, **STEADY), "dpo": stage("dpo", **STEADY, **{"from": "sft"})}
    tasks = {"mmlu": {"task": "mmlu", "path": project.write_mmlu(), "models": "dpo", "shots": 1}}
    project.run(store="unbroken", stages=stages, evaluation=tasks)
    expected = project.weights("dpo")
    stages["sft"]["resources"] = {"gpus": 2, "processes": 1}
    stages["dpo"]["resources"] = {"gpus": 1, "nodes": 2, "strategy": "zero3"}
    project.set(
        store="store",
        stages=stages,
        export=["dpo"],
        inference={"i": {"data": "rows", "models": "dpo", "max_new_tokens": 2}},
    )
    run = start(
        project, "--profile", "slurm", "all", **pausing(project, "(name, step) in [('sft', 3), ('sft', 5), ('dpo', 4)]")
    )
    wait_for(Path("sft-3").exists, 600)
    project.write("run.yaml", "{ edited, and not even YAML")
    [job] = jobs_of("sft")
    asked = slurm("scontrol", "show", "job", job)
    assert "NumTasks=1 " in asked and re.search("TresPerNode=gres.gpu:toy:2", asked) and "NtasksPerTRES" not in asked
    slurm("scontrol", "requeue", job)
    wait_for(Path("sft-5").exists, 600)
    assert jobs_of("sft") == [job], "Slurm restarts a requeued job, so Snakemake must not"
    slurm("scontrol", "update", f"job={job}", "EndTime=now+2")
    wait_for(Path("dpo-4").exists, 600)
    assert "JobState=TIMEOUT" in slurm("scontrol", "show", "job", job)
    slurm("scancel", *jobs_of("dpo"))
    output = finish(run, project)
    assert "dpo: resuming from step 4" in output and "mmlu (n=13)" in output
    assert Path("sft.steps").read_text() == Path("dpo.steps").read_text() == "1 2 3 4 5 6 7 8 "
    assert (
        project.read("stages/dpo/manifest.json")["hardware"].items()
        >= {"nodes": 2, "world_size": 2, "strategy": "zero3"}.items()
    )
    assert_same_weights(project.weights("dpo"), expected, 1e-4)
    for rule in ("prepare_rows", "preflight", "merge_dpo"):
        asked = slurm("scontrol", "show", "job", jobs_of(rule)[0])
        assert "Partition=cpu" in asked and "gres" not in asked


@on_cluster
def test_a_second_snakemake_waits_for_the_jobs_of_a_killed_one(project):
    project.run(stages={"s": stage("sft", resources={"time": "20m"})}, export=[], until="preflight")
    environment = pausing(project, "step == 2")
    first = start(project, "--profile", "slurm", "all", **environment)
    wait_for(Path("s-2").exists, 600)
    os.killpg(first.pid, signal.SIGKILL)
    first.communicate()
    assert list(project.plan().job("s").spec.work.glob("checkpoint-1")), "a job with a time limit times a save at once"
    second = start(project, "--profile", "slurm", "all", **environment)
    assert any("Waiting for them" in line for line in second.stdout)
    Path("release").touch()
    finish(second, project)
    assert len(jobs_of("s")) == 1 and Path("s.steps").read_text() == "1 2 3 4 "
    assert project.weights("s")


@on_cluster
def test_a_job_is_submitted_with_the_best_that_the_same_run_chose(project):
    data, swept = {"rows": {"path": "rows.jsonl", "validation": 3}}, {"learning_rate": [1e-5, 1e-2]}
    project.run(data=data, stages={"s": stage("sft", sweep=swept)})
    project.set(best={"top": "s"}, export=["top"]).snakemake("--profile", "slurm", "all")
    assert len(jobs_of("merge_top")) == 1 and not jobs_of("top") and not jobs_of("report")
    assert project.read("models/top/manifest.json")["lineage"] == [
        project.read("stages/s_learning_rate-0.01/manifest.json")["id"]
    ]


def failures(tmp_path, *history):
    """Whether each failure, given as (cause, step saved), is followed by another attempt; and the resources then."""
    attempts = Attempts("s", tmp_path / "outcome", tmp_path / "progress", tmp_path / "log", on_cluster=True)
    answers = []
    for retried, (cause, step) in enumerate(history):
        write_json(attempts.outcome, {"cause": cause, "message": ""})
        write_json(attempts.progress, step)
        answers.append(Retries(attempts) > retried)
    return answers, attempts.factors


@pytest.mark.parametrize(
    ("history", "answers", "memory", "time"),
    [
        ([("input", None)], [False], 1, 1),
        ([("gpu_memory", 5)], [False], 1, 1),
        ([("memory", None)], [True], 2, 1),
        ([("time", None)], [True], 1, 2),
        ([("time", step) for step in range(1, 10)], [True] * 9, 1, 1),
        ([("killed", 3)] * 4, [True, True, True, False], 1, 1),
    ],
)
def test_retries_follow_the_cause(tmp_path, history, answers, memory, time):
    assert failures(tmp_path, *history) == (answers, {"memory": memory, "time": time})


def test_a_site_sets_the_account_and_limits_and_a_container(project):
    spec = project.set(stages={"s": stage("sft", resources={"gpus": 8, "nodes": 2, "time": "1d"})}).plan().job("s").spec
    project.write(
        "site.yaml", "{account: lab, max_time: 12h, srun_options: --container-image=a.sqsh, python: /opt/python}"
    )
    site, asked = Slurm([]).site, Slurm([]).reservation(spec, memory_factor=2)
    assert (
        asked.items()
        >= {"slurm_account": "lab", "runtime": 720, "mem_mb": 2 * 8 * 48 * 1024, "gres": "gpu:8", "tasks": 2}.items()
    )
    words = command(spec, Path("spec.json"), Layout(), site)
    assert words[0] == "srun" and words[-6:-3] == ["--container-image=a.sqsh", "/opt/python", "-m"]
