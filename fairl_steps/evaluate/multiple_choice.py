"""MMLU and questions like it: the model's answer is the option that it finds likeliest."""

from collections import defaultdict
from statistics import fmean
from string import ascii_uppercase
from typing import Any

import torch

from fairl_steps.data.chat import Sequence
from fairl_steps.data.questions import encode_question, load_questions, options
from fairl_steps.data.values import Row
from fairl_steps.errors import UserError
from fairl_steps.evaluate.mmlu_categories import CATEGORY
from fairl_steps.evaluate.statistics import accuracy
from fairl_steps.models import hardware, serving
from fairl_steps.models.forward import batch_of, is_shared, serve_log_probs
from fairl_steps.models.loading import context_length, load_chat
from fairl_steps.models.tree import cut
from fairl_steps.progress import warn
from fairl_steps.settings.specs import TaskSpec
from fairl_steps.settings.tasks import MultipleChoice

QUESTIONS_PER_PART = 128


@torch.no_grad()
def log_likelihoods(model: Any, groups: list[list[Sequence]], budget: int) -> list[list[float]]:
    """For each sequence, the log-probability of its trained tokens."""
    results: list[list[float]] = [[] for _ in groups]
    # Options of one token, such as letters, are all read from one pass over their question.
    items = [[sequence.ids[:-1] for sequence in group] for group in groups]
    items = [item[:1] if is_shared(model) and item.count(item[0]) == len(item) else item for item in items]
    for batch in cut(items, budget, shared=is_shared(model)):
        inputs = batch_of([sequence for index in batch for sequence in groups[index]], 0, model.device)
        sums = model(**inputs, fused_lm_head=True).log_probs.sum(1)
        if not sums.isfinite().all():
            raise UserError("the model gave log-probabilities that are not finite. Try the model's `dtype: float32`.")
        for index, values in zip(batch, sums.cpu().split([len(groups[index]) for index in batch]), strict=True):
            results[index] = values.tolist()
    return results


def evaluate(spec: TaskSpec, settings: MultipleChoice) -> tuple[Row, list[Row]]:
    chat, model = load_chat(spec.model), serving.load_model(spec)
    serve_log_probs(model)
    questions, examples = load_questions(spec.store / spec.data.id, settings)
    context = context_length(model.config)

    def score(part: list[Row]) -> list[Row]:
        groups, cut_off = [], []
        for question in part:
            prompt, endings = encode_question(question, examples[question["subject"]], settings, chat)
            # As in lm-eval, a prompt that is too long loses its beginning.
            room = context + 1 - max(map(len, endings)) if context else len(prompt)
            groups.append([Sequence.of(prompt[-room:], ending) for ending in endings])
            cut_off.append(len(prompt) > room)
        scores = log_likelihoods(model, groups, hardware.token_budget(settings.micro_batch_tokens))
        return [_sample(*values, settings) for values in zip(part, scores, cut_off, strict=True)]

    samples = serving.in_parts(spec, questions, QUESTIONS_PER_PART, "question", score)
    return _summary(samples, settings), samples


def _sample(question: Row, log_probs: list[float], truncated: bool, settings: MultipleChoice) -> Row:
    scores = [value / max(1, len(option)) for value, option in zip(log_probs, options(question, settings), strict=True)]
    best = scores.index(max(scores))
    graded = {"answer": ascii_uppercase[question["answer"]], "prediction": ascii_uppercase[best]}
    return question | graded | {"correct": best == question["answer"], "logprobs": log_probs, "truncated": truncated}


def _summary(samples: list[Row], settings: MultipleChoice) -> Row:
    def grouped(names: list[str]) -> dict[str, Row]:
        scores = defaultdict(list)
        for name, sample in zip(names, samples, strict=True):
            scores[name].append(sample["correct"])
        return {name: accuracy(values) for name, values in scores.items()}

    subjects = grouped([sample["subject"] for sample in samples])
    summary = accuracy([sample["correct"] for sample in samples]) | {
        "macro_accuracy": fmean(subject["accuracy"] for subject in subjects.values()),
        "mode": "chat" if settings.chat else "plain",
        "protocol": settings.protocol,
        "shots": settings.shots,
        "truncated": sum(sample["truncated"] for sample in samples),
        "subjects": subjects,
    }
    if settings.task == "mmlu":
        summary["categories"] = grouped([CATEGORY.get(sample["subject"], "unknown") for sample in samples])
    if summary["truncated"]:
        warn(f"{summary['truncated']} prompts were longer than the model can read, and lost their beginning.")
    return summary
