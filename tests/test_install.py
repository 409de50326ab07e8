"""fairl outside its checkout: installed from a wheel or from git, and as a module of another workflow."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from project import ROOT, stage

from fairl_steps import __version__
from fairl_steps.core.runtime import packages

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-build-isolation", "--no-index"]


def install(folder, source):
    """A new environment with fairl alone in it. It borrows the other packages, which are gigabytes."""
    checkout, environment = folder / "checkout", folder / "environment"
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: os.path.lexists(ROOT / name), listed.splitlines()):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name, follow_symlinks=False)
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *ALONE, "--wheel-dir", folder, checkout], check=True)
        target = next(folder.glob("*.whl"))
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=all"]):
            subprocess.run([*git, *words], check=True)
        target = f"git+{checkout.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    next(environment.glob("lib/*/site-packages")).joinpath("others.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([environment / "bin/python", *PIP[1:], "install", "--ignore-installed", *ALONE, target], check=True)
    shutil.rmtree(checkout)
    return environment / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_writes_a_project_that_runs(project, model, tmp_path, source):
    programs = install(tmp_path, source)
    for file in project.folder.iterdir():
        file.unlink()
    assert project.call([programs / "fairl", "--version"]) == f"fairl {__version__}\n"
    assert project.call([programs / "python", "-c", "import fairl_steps as f; print(f.SNAKEFILE)"]).startswith(
        str(programs.parent)
    )
    project.call([programs / "fairl", "init"])
    assert "already exists" in project.call([programs / "fairl", "init"], fails=True)
    planned = project.call(
        [programs / "python", "-m", "snakemake", "--profile", "slurm", "-n", "--config", f"model={model}"]
    )
    assert "rule dpo:" in planned and "gres=gpu:1" in planned and "rule report:" in planned, planned

    small = {"model": model, "stages": "{}", "inference": "{}", "evaluation": "{}"}
    if source == "wheel":
        small["stages"] = "{sft: {method: sft, data: orders, max_steps: 1}}"
    output = project.call(
        [
            programs / "fairl",
            "run",
            "-c1",
            *(f"--set={key}={value}" for key, value in (small | {"export": "[]"}).items()),
        ]
    )
    assert "results/demo/report.html" in output and Path("results/demo/stages/sft/model").exists() == (
        source == "wheel"
    )


def test_another_workflow_uses_fairl_as_a_module(project):
    """The example in the manual."""
    example = re.search(r"```snakemake\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    project.write("Snakefile", example.replace("my.yaml", "run.yaml") + '\nonsuccess:\n    print("their own hook")\n')
    inference = {"answers": {"data": "rows", "max_new_tokens": 2, "models": "base"}}
    command = [sys.executable, "-m", "snakemake", "-c1", "count"]
    project.run(inference=inference, until="preflight")
    assert "their own hook" in project.call(command) and Path("count.txt").read_text().strip() == "12"
    assert "Nothing to be done" in project.call(command)
    project.run(inference={"answers": inference["answers"] | {"limit": 5}})
    assert "rule fairl_" not in project.call(command) and Path("count.txt").read_text().strip() == "5"


def test_a_missing_package_is_named_before_any_job_starts(project):
    project.write(
        "hidden/sitecustomize.py", "import sys\nsys.modules.update(dict.fromkeys(['wandb', 'bitsandbytes']))\n"
    )
    project.set(stages={"s": stage("sft", lora=True, quantize="nf4")}, wandb=True)
    output = project.snakemake("all", fails=True, PYTHONPATH="hidden")
    assert "`wandb` needs wandb. Run `pip install 'wandb'`" in output and "pip install 'bitsandbytes" in output
    assert "Traceback" not in output and not list(Path("results/store").glob("data-*"))


def test_optional_packages_are_not_required():
    required, _, optional = (ROOT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")
    for requirement in " ".join(packages.REQUIREMENTS.values()).split():
        assert f'"{requirement}' in optional and f'"{requirement}' not in required
