import sys
from pathlib import Path

import pytest
from project import ROOT

from benchmarks.gpu_report import run_section
from benchmarks.scaling import timed


def test_a_command_is_charged_its_own_memory_and_not_that_of_its_caller():
    ballast = b"x" * 300 * 2**20
    small, large = (timed("-c", f"held = b'x' * {size} * 2**20")[1] for size in (0, 100))
    assert small < 50 < len(ballast) / 2**20
    assert large - small == pytest.approx(100, abs=15)


def test_a_command_that_fails_gives_its_output_and_no_figure():
    with pytest.raises(SystemExit, match="no such row"):
        timed("-c", "print('no such row'); raise SystemExit(3)")


@pytest.mark.slow
def test_the_gpu_report_can_be_rehearsed_without_a_gpu_or_data(project):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "dpo", "profile", "--output", "report.md"]
    project.call(command, PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="")
    report = Path("report.md").read_text()
    assert "this is a rehearsal" in report and "results agree" in report and "Self CPU" in report


def test_a_section_of_the_gpu_report_that_runs_out_of_time_says_so(tmp_path):
    text, passed = run_section("machine", tmp_path, 0.6)
    assert "Stopped after 1 s" in text and not passed
