"""Draws the docs' pictures: the default run's DAG, and the RL recipes' curves if their results are here."""

import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from fairl_steps.files import read_jsonl

DOCS = Path(__file__).parent
CURVES = {"GRPO": "smollm2-grpo/stages/rl", "GSPO": "smollm2-gspo/stages/rl", "PPO": "smollm2-ppo/stages/ppo"}


def draw_dag() -> None:
    graph = subprocess.run([sys.executable, "-m", "snakemake", "--dag"], capture_output=True, check=True).stdout
    # Finished jobs are dashed, and most edges repeat what others imply.
    reduced = subprocess.run(["tred"], input=graph.replace(b",dashed", b""), capture_output=True, check=True).stdout
    subprocess.run(["dot", "-Grankdir=LR", "-Tsvg", "-o", DOCS / "dag.svg"], input=reduced, check=True)


def draw_curves(results: Path) -> None:
    figure, panels = plt.subplots(1, len(CURVES), figsize=(10, 2.8), layout="constrained")
    for panel, (title, folder) in zip(panels, CURVES.items(), strict=True):
        for name, key, style, label in [
            ("metrics", "reward", "-", "rollouts"),
            ("validation", "eval_reward", "o-", "held out"),
        ]:
            lines = read_jsonl(results / folder / f"{name}.jsonl")
            panel.plot([line["step"] for line in lines], [line[key] for line in lines], style, label=label)
        panel.set(
            title=title, xlabel="step", ylabel="reward model's score" if title == "PPO" else "share of sums right"
        )
    panels[0].legend()
    figure.savefig(DOCS / "rl-curves.png", dpi=110)


if __name__ == "__main__":
    draw_dag()
    if all(Path("results", folder).exists() for folder in CURVES.values()):
        draw_curves(Path("results"))
