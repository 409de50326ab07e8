"""5-shot MMLU beside lm-eval."""

from typing import Any

from benchmarks.meter import ON_GPU, Meter
from benchmarks.work import Choice, Work
from fairl_steps.core.files import read_jsonl


class Mmlu(Work):
    title, peer_name = "MMLU, 5-shot", "lm-eval"
    subjects = ("high_school_biology", *(("econometrics", "philosophy", "security_studies") if ON_GPU else ()))

    @property
    def limit(self) -> int:
        return (64 if self.trial else 1000) if ON_GPU else (8 if self.trial else 40)

    def choices(self) -> dict[str, list[Choice]]:
        return {"fairl": [{}], "peer": [{"batch_size": size} for size in ((8, 32, 64) if ON_GPU else (1, 4))]}

    def fairl(self, meter: Meter, choice: Choice) -> Any:
        task = {"task": "mmlu", "path": str(self.data / "mmlu"), "subjects": list(self.subjects), "limit": self.limit}
        samples = read_jsonl(self.run_job(meter, "mmlu_base", evaluation={"mmlu": task | choice}) / "samples.jsonl")
        return {f"{sample['subject']} {sample['index']}": sample["logprobs"] for sample in samples}

    def peer(self, meter: Meter, choice: Choice) -> Any:
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        from tests.lm_eval_mmlu import mmlu_task

        model, tokenizer = self.load()
        scorer = HFLM(model, tokenizer=tokenizer, **choice)
        tasks = {f"mmlu_{subject}": mmlu_task(self.data / "mmlu", subject, 5) for subject in self.subjects}
        with meter.timing():
            samples = evaluate(scorer, tasks, limit=self.limit, log_samples=True, bootstrap_iters=0)["samples"]
        return {
            f"{subject} {sample['doc_id']}": [response[0] for response in sample["filtered_resps"]]
            for subject in self.subjects
            for sample in samples[f"mmlu_{subject}"]
        }

    def agreement(self, ours: Any, theirs: Any) -> tuple[bool, str]:
        gaps = [abs(a - b) for question in theirs for a, b in zip(ours[question], theirs[question], strict=True)]
        mean = sum(gaps) / len(gaps)
        close = ours.keys() == theirs.keys() and mean < (0.15 if ON_GPU else 1e-3)
        return (
            close,
            f"{len(ours)} questions; log-probabilities differ by {mean:.1e} on average, {max(gaps):.1e} at most",
        )
