"""lm-eval's own MMLU tasks, pointed at a folder in MMLU's original layout.

As a script, compares a finished evaluation of a pretrained model with lm-eval:

    python tests/lm_eval_mmlu.py results/smollm2/evaluation/mmlu/base
"""

import csv
import sys
from pathlib import Path

import lm_eval
import yaml
from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM

from fairl_steps.core.files import read_json, read_jsonl

TASKS = Path(lm_eval.__path__[0], "tasks", "mmlu", "default")


def mmlu_task(folder, subject, shots):
    def split(name):
        with (folder / name / f"{subject}_{name}.csv").open(newline="", encoding="utf-8") as file:
            return Dataset.from_list(
                [{"question": r[0], "choices": r[1:5], "answer": "ABCD".index(r[5])} for r in csv.reader(file)]
            )

    config = {}
    for name in ("_default_template_yaml", f"mmlu_{subject}.yaml"):
        config |= yaml.safe_load((TASKS / name).read_text())
    del config["include"]
    splits = DatasetDict(dev=split("dev"), test=split("test"))
    return ConfigurableTask(config=config | {"custom_dataset": lambda **_: splits, "num_fewshot": shots})


def lm_eval_log_probs(model, folder, subjects, shots, batch_size=4):
    """For each (subject, index): the choices' log-probabilities, and whether the likeliest is right."""
    tasks = {f"mmlu_{subject}": mmlu_task(folder, subject, shots) for subject in subjects}
    scorer = HFLM(model, device="cpu", dtype="float32", batch_size=batch_size)
    samples = evaluate(scorer, tasks, log_samples=True, bootstrap_iters=0)["samples"]
    return {
        (subject, sample["doc_id"]): ([response[0] for response in sample["filtered_resps"]], bool(sample["acc"]))
        for subject in subjects
        for sample in sorted(samples[f"mmlu_{subject}"], key=lambda sample: sample["doc_id"])
    }


if __name__ == "__main__":
    result = Path(sys.argv[1])
    manifest, samples = read_json(result / "manifest.json"), read_jsonl(result / "samples.jsonl")
    settings = manifest["settings"]
    theirs = lm_eval_log_probs(
        manifest["model"]["folder"], Path(settings["path"]), settings["subjects"], settings["shots"], 1
    )
    pairs = [(sample, *theirs[sample["subject"], sample["index"]]) for sample in samples]
    worst = max(
        abs(a - b) for sample, log_probs, _ in pairs for a, b in zip(sample["logprobs"], log_probs, strict=True)
    )
    same = sum(sample["correct"] == correct for sample, _, correct in pairs)
    print(f"largest difference in a log-probability: {worst:.1e}; same grade on {same} of {len(pairs)} questions")
