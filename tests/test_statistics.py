"""Scores keep honest intervals when questions repeat, rewards are pass or fail, or replies are cut off."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from project import stage
from scipy import stats

from fairl_steps.evaluate.statistics import mean
from fairl_steps.lib.scores import wording
from fairl_steps.lib.scores.findings import judge
from fairl_steps.lib.scores.paired import compare


def wilson(right, n):
    return pytest.approx(list(stats.binomtest(right, n).proportion_ci(method="wilson")))


def evaluate(project, api, rows, **task):
    project.run(
        models={"hosted": {"url": api.url, "model": "m"}},
        data={"rows": project.write("asks.jsonl", rows)},
        evaluation={"e": {"data": "rows", "models": ["hosted"]} | task},
        report=True,
    )
    return project.read("evaluation/e/hosted/summary.json")


@pytest.mark.parametrize("task", [{"task": "exact_match"}, {"task": "reward", "rewards": ["exact_match"]}])
def test_a_repeated_question_counts_once(project, api, task):
    rows = [{"id": n, "prompt": f"say {n % 5}", "answer": "no"} for n in range(160)]
    summary = evaluate(project, api, rows, **task)
    assert (summary["n"], summary["repeated"], summary["interval"]) == (5, 155, wilson(0, 5))
    assert "155 rows repeat a question" in summary["warnings"][0]


def test_a_question_weighs_the_same_however_often_it_is_repeated(project, api):
    rows = [{"prompt": "a", "answer": "a!"}] * 9 + [{"prompt": "b", "answer": "no"}]
    assert evaluate(project, api, rows, task="exact_match")["accuracy"] == 0.5


def test_repeats_count_once_in_multiple_choice(project):
    rows = [{"question": f"say {n % 3}", "choices": ["yes", "no"], "answer": "A"} for n in range(12)]
    project.run(evaluation={"e": {"task": "multiple_choice", "path": project.write("quiz.jsonl", rows)}})
    assert project.read("evaluation/e/base/summary.json")["n"] == 3


@pytest.mark.parametrize(("passed", "weight"), [(0, 1), (6, 1), (8, 1), (6, 2.5)])
def test_a_reward_that_is_pass_or_fail_gets_wilsons_interval(project, api, passed, weight):
    rows = [{"prompt": f"say {n}", "answer": f"say {n}!" if n < passed else "no"} for n in range(8)]
    summary = evaluate(project, api, rows, task="reward", rewards=[{"name": "exact_match", "weight": weight}])
    assert [end / weight for end in summary["interval"]] == wilson(passed, 8)


SHARES = st.sampled_from([0.0, 1.0]) | st.floats(0, 1).map(lambda value: round(value, 3))


@given(st.lists(st.tuples(SHARES, SHARES), min_size=2, max_size=12))
def test_intervals_hold_their_score_stay_in_range_and_are_never_empty(pairs):
    one, other = map(list, zip(*pairs, strict=True))
    alone, paired = mean("reward", one), compare(one, other)
    assert (
        0 <= alone["interval"][0] <= alone["reward"] + 1e-12 and alone["reward"] <= alone["interval"][1] + 1e-12 <= 1.01
    )
    assert -1 <= paired["interval"][0] <= paired["difference"] <= paired["interval"][1] <= 1
    assert alone["interval"][0] < alone["interval"][1] and paired["interval"][0] < paired["interval"][1]


def test_holms_correction_counts_comparisons_in_which_nothing_differs():
    same = {"n": 20, "p": 1.0, "wins": 0, "losses": 0, "verdict": "worse"}
    comparisons = [same | {"p": 0.03, "wins": 6}, dict(same), dict(same)]
    judge(comparisons)
    assert (comparisons[0]["corrected_p"], comparisons[0]["verdict"]) == (pytest.approx(0.09), "within noise")


def test_the_error_rate_holds_when_most_models_answer_alike():
    rng, false_alarms = np.random.default_rng(0), 0
    for _ in range(300):
        changes = rng.choice([-1, 0, 1], (6, 60), p=[0.1, 0.8, 0.1]) * (rng.random((6, 1)) < 0.5)
        found = [compare(row > 0, row < 0) for row in changes]
        comparisons = [one | {"wins": one["up"], "losses": one["down"], "verdict": "differs"} for one in found]
        judge(comparisons)
        false_alarms += any(one["verdict"] == "differs" for one in comparisons)
    assert false_alarms / 300 < 0.05


@pytest.mark.parametrize(
    ("metric", "values", "written"),
    [
        ("loss", [-0.00021, -0.00032, -0.00011], "-0.0002 [-0.0003, -0.0001]"),
        ("loss", [0.25, 0.1, 0.4], "+0.250 [+0.100, +0.400]"),
        ("accuracy", [0.0003, 0.0001, 0.0005], "+0.03 points [+0.01, +0.05]"),
    ],
)
def test_a_difference_has_enough_digits_to_be_told_from_zero(metric, values, written):
    assert wording.difference({"metric": metric, "difference": values[0], "interval": values[1:]}) == written


def test_cut_off_replies_are_counted_apart_and_warned_of(project, capsys):
    rows = [{"prompt": f"say {n}", "answer": "7"} for n in range(6)]
    data = {"rows": project.write("asks.jsonl", rows)}
    project.run(data=data, evaluation={"e": {"task": "gsm8k", "data": "rows", "max_new_tokens": 1}})
    assert project.read("evaluation/e/base/summary.json")["cut_off"] == 6
    assert "6 of 6 replies were cut off, which may cost up to 100.0 points" in capsys.readouterr().err


def test_overlap_judges_a_whole_chat_and_not_its_last_words(project):
    def chat(question):
        texts = [question, "It is so.", "Thanks!", "You are welcome."]
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}

    data = {
        "rows": project.write("trained.jsonl", [chat("Is a cat good?"), chat("Did a dog sit?")]),
        "held": project.write("held.jsonl", [chat("Is the moon far?"), chat("Is a cat good?")]),
    }
    task = {"task": "loss", "data": "held", "models": ["s"]}
    project.run(data=data, stages={"s": stage("sft", max_steps=1)}, evaluation={"e": task})
    assert project.read("overlap/e/report.json")["indices"] == [1]
