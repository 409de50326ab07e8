"""How the time and memory of preparing data grow with its rows: `make bench`."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fairl_steps.plan.build import build_plan
from fairl_steps.settings.load import load_config

WORDS = [f"word{n}" for n in range(5000)]


def measure(rows: int) -> tuple[float, float]:
    """Seconds and peak megabytes for the whole job, with a validation split and removal of duplicates."""
    rng = random.Random(0)
    with open("rows.jsonl", "w") as file:
        for n in range(rows):
            prompt, completion = (" ".join(rng.choices(WORDS, k=words)) for words in (20, 40))
            file.write(json.dumps({"id": n, "prompt": prompt, "completion": completion}) + "\n")
    Path("run.yaml").write_text("data: {rows: {path: rows.jsonl, validation: 0.05, deduplicate: true}}")
    Path("spec.json").write_text(
        build_plan(*load_config([Path("run.yaml")])).job("prepare_rows").spec.model_dump_json()
    )
    started = time.perf_counter()
    job = subprocess.Popen([sys.executable, "-m", "fairl_steps.prepare", "spec.json"], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit("the job failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        results = {rows: measure(rows) for rows in (100_000, 1_000_000)}
    for rows, (seconds, megabytes) in results.items():
        print(f"{rows:>9,} rows: {seconds:5.1f} s, {megabytes:4.0f} MB")
    print(f"ten times the rows took {results[1_000_000][0] / results[100_000][0]:.1f} times as long")


if __name__ == "__main__":
    main()
