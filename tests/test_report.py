"""The report, in a real Chromium."""

import csv
import random
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from project import require_installed, sample_rows, stage

from fairl_steps.core.files import write_json, write_jsonl
from fairl_steps.core.specs import ModelNote, Node
from fairl_steps.evaluate.mmlu_categories import CATEGORY
from fairl_steps.evaluate.statistics import accuracy
from fairl_steps.report import step
from fairl_steps.report.jobs import ReportSpec

HOSTILE = "=1+1</script><img src=x onerror='window.pwned=1'><a href='https://example.com'>x</a>{{7*7}}<!--"


@pytest.fixture(scope="module", autouse=True)
def chromium():
    require_installed(shutil.which("chromium"), "Chromium")


@pytest.fixture
def page():
    """Fails its test on any error in the page, and on any request that would leave the file."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, faults = browser.new_context(offline=True).new_page(), []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
        yield page
        browser.close()
    assert not faults


def draw_everything(page):
    for plot in page.locator(".plot").all():
        plot.scroll_into_view_if_needed()
        expect(plot.locator(".main-svg").first).to_be_visible(timeout=60_000)


def test_every_section_works_and_text_stays_text(project, page):
    rows = [row | {"prompt": f"{HOSTILE} {n}", "answer": "good"} for n, row in enumerate(sample_rows())]
    project.write("rows.jsonl", [*(row | {"chosen": "good"} for row in rows), rows[0] | {"rejected": ""}])
    project.write(
        "quiz.jsonl",
        [{"question": HOSTILE, "choices": ["a", HOSTILE], "answer": "A", "subject": s} for s in (HOSTILE, "b")],
    )
    swept = {"learning_rate": [1e-6, 0.02], "trainer.run_name": [HOSTILE]}
    project.run(
        data={"rows": {"path": "rows.jsonl", "validation": 3}},
        stages={
            "sft": stage("sft", max_steps=12, snapshots=1, sweep=swept),
            "rl": stage("grpo", max_steps=2, **{"from": "top"}),
        },
        best={"top": "sft"},
        evaluation={
            "says_good": {"task": "exact_match", "data": "rows", "split": "all", "max_new_tokens": 3, "curve": True},
            "quiz": {"task": "multiple_choice", "path": "quiz.jsonl"},
        },
        inference={"i": {"data": "rows", "models": "base", "max_new_tokens": 2}},
        export=[],
        report=True,
    )
    page.goto(Path(shutil.copy(project.path("report.html"), "alone.html")).absolute().as_uri())
    titles = [
        "Comparison",
        "Jobs",
        "Curves",
        "Sweeps",
        "Subjects",
        "Responses",
        "Fixed and broken",
        "Dropped rows",
        "Lineage",
    ]
    assert page.locator("h2").all_inner_texts() == titles
    answers = page.locator(".answers").first.inner_text()
    assert (
        "sft_learning_rate-0.02" in answers
        and "better against base" in answers
        and "fairl reproduce results/run/" in answers
    )
    draw_everything(page)
    assert (
        "empty rejected" in page.inner_text("#dropped")
        and "reward" in page.locator("#curves .gtitle").all_text_contents()
    )

    page.fill("#responses input", "<!-- 11")
    assert page.inner_text("#responses .count") == "1 question(s)." and HOSTILE in page.inner_text("#responses tbody")
    page.select_option("#changes select", index=1)
    assert [page.inner_text(f"#changes .{side} .count") for side in ("fixed", "broken")] == [
        "12 question(s).",
        "0 question(s).",
    ]
    assert any(HOSTILE in text for text in page.locator("#subjects .ytick").all_text_contents())
    assert page.evaluate("window.pwned") is None and page.locator("main img, main a").count() == 0
    with project.path("report/subjects.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["subject"] == f"'{HOSTILE}"


def large_report(folder):
    """Fifty models on as many questions as MMLU has."""
    rng, subjects, links = random.Random(0), [list(CATEGORY)[n * 57 // 14042] for n in range(14042)], {}
    for model in ["base", *(f"m{n}" for n in range(49))]:
        scores = [int(rng.random() < 0.4) for _ in subjects]
        grouped = {name: [] for name in CATEGORY}
        for subject, score in zip(subjects, scores, strict=True):
            grouped[subject].append(score)
        summary = accuracy(scores) | {"subjects": {name: accuracy(values) for name, values in grouped.items()}}
        write_json(folder / model / "summary.json", summary | {"metric": "accuracy", "higher_is_better": True})
        write_json(
            folder / model / "scores.json",
            {"scores": scores, "answers": ["BA"[s] for s in scores], "basis": None, "own_scores": None},
        )
        links[f"evaluation/mmlu/{model}"] = model
    question = {"choices": ["a plausible choice of some length"] * 4, "answer": "A"}
    write_jsonl(
        folder / "base/samples.jsonl",
        (question | {"subject": s, "question": f"Q{n}? " + "word " * 55} for n, s in enumerate(subjects)),
    )
    notes = {f"m{n}": ModelNote(parent=f"m{n - 1}" if n else "base") for n in range(49)}
    graph = {"mmlu": Node(ids=[], needs=[])}
    spec = ReportSpec(
        name="report",
        step="report",
        id="r",
        version=1,
        where="",
        store=folder,
        scratch=folder,
        folder="large",
        links=links,
        notes=notes,
        graph=graph,
        gates={},
    )
    spec.output.mkdir(parents=True)
    step.run(spec)
    return spec.output / "report.html"


def test_fifty_models_on_all_of_mmlu_stay_a_small_page(tmp_path, page):
    file = large_report(tmp_path)
    page.goto(file.as_uri())
    draw_everything(page)
    assert file.stat().st_size < 20e6 and page.locator("main *").count() < 5000
    assert page.inner_text("#responses .count") == "14042 question(s)."
    page.fill("#responses input", "q14041?")
    assert page.inner_text("#responses .count") == "1 question(s)."
    assert page.locator("table .tag.better, table .tag.worse").count() == 0, "the models differ by chance alone"
