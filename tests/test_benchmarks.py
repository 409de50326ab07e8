import pytest

from benchmarks.scaling import timed


def test_a_command_is_charged_its_own_memory_and_not_that_of_its_caller():
    ballast = b"x" * 300 * 2**20
    small, large = (timed("-c", f"held = b'x' * {size} * 2**20")[1] for size in (0, 100))
    assert small < 50 < len(ballast) / 2**20
    assert large - small == pytest.approx(100, abs=15)


def test_a_command_that_fails_gives_its_output_and_no_figure():
    with pytest.raises(SystemExit, match="no such row"):
        timed("-c", "print('no such row'); raise SystemExit(3)")
