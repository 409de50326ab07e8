"""Check every job that is still to run, on its real rows, before any of them asks for a GPU."""

import shutil
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from fairl_steps.data.questions import encode_question, load_questions
from fairl_steps.data.stored import ORIGIN
from fairl_steps.data.tokenized import load_stage_data
from fairl_steps.data.values import describe
from fairl_steps.errors import UserError
from fairl_steps.files import write_json
from fairl_steps.models.loading import has_score_head, load_chat, load_config
from fairl_steps.models.serving import prompted_rows
from fairl_steps.preflight import stages
from fairl_steps.preflight.rewards import check_answers, check_rewards
from fairl_steps.progress import say
from fairl_steps.settings.methods import Rl
from fairl_steps.settings.packages import missing_packages
from fairl_steps.settings.specs import ModelRef, PreflightSpec, TaskSpec, TrainSpec
from fairl_steps.settings.tasks import Generative, MultipleChoice
from fairl_steps.train.estimates import estimate


def _check_model(model: ModelRef, attention: str | None) -> None:
    folder = model.root.folder
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise UserError(f"{model.root.path} holds no weights: there is no safetensors file in {folder}.")
    if attention not in (None, "sdpa", "eager") and "flash" not in str(attention):
        raise UserError(f"`attention` is '{attention}'. Choose sdpa, eager or a flash attention implementation.")
    if attention == "flash_attention_2" and not find_spec("flash_attn"):
        raise UserError("`attention: flash_attention_2` needs the package flash-attn. Install it, or use sdpa.")


def check_stage(spec: TrainSpec) -> dict[str, Any]:
    stage = spec.settings
    _check_model(spec.start, stage.attention)
    model, chat = stages.empty_model(spec), load_chat(spec.trained)
    stages.check_parallelism(spec, model)
    stages.add_adapter(spec, model)
    data = load_stage_data(spec, chat)
    steps = stage.total_steps(len(data.train))
    stages.check_trainer_arguments(spec, steps)
    stages.check_lengths(spec, data, model)
    findings = stages.check_schedule(spec, data, steps)
    if isinstance(stage, Rl):
        findings += check_rewards(spec, stage, data, chat)
    sizes = estimate(spec, model, data.longest, stage.gradient_checkpointing is not False)
    if (free := shutil.disk_usage(spec.scratch).free / 2**30) < sizes["scratch_gib"]:
        findings.append(
            f"checkpoints need about {sizes['scratch_gib']:.0f} GiB, but {spec.scratch} has {free:.0f} free."
        )
    lines = [describe(data.report)]
    for name, report in data.report["data"].items():
        lines.append(
            "  tokens per row of {}: median {median}, 95% within {p95}, longest {max}".format(name, **report["tokens"])
        )
    lines.append(
        f"  {steps} steps of {stage.batch_size} on {len(data.train):,} examples; {len(data.validation):,} held out"
    )
    lines.append("  roughly {:.1f} GiB per GPU, {:.1f} GiB of checkpoints, {:.1f} GiB kept".format(*sizes.values()))
    return {"summary": "\n".join(lines), "warnings": findings, "rows": data.report, "steps": steps, **sizes}


def check_task(spec: TaskSpec) -> dict[str, Any]:
    settings, chat = spec.settings, load_chat(spec.model)
    _check_model(spec.model, settings.attention)
    if has_score_head(load_config(spec.model)):
        raise UserError(f"{spec.model.name} is a reward model, and cannot answer prompts.")
    if isinstance(settings, MultipleChoice):
        questions, examples = load_questions(spec.store / spec.data.id, settings)
        encode_question(questions[0], examples[questions[0]["subject"]], settings, chat)
        return {"summary": f"{len(questions):,} questions in {len(examples)} subject(s)", "warnings": []}
    assert isinstance(settings, Generative)
    rows, requests = prompted_rows(spec, settings, chat)
    findings = check_answers(settings, "this evaluation", ((row[ORIGIN], row) for row in rows))
    notes = "".join(f"\n  note: {note} ({count:,})" for note, count in chat.notes.items())
    longest = max(len(request.prompt) for request in requests)
    return {"summary": f"{len(rows):,} prompts, the longest of {longest} tokens{notes}", "warnings": findings}


def run(spec: PreflightSpec) -> dict[str, Any]:
    checks: list[tuple[Any, Callable[[Any], dict[str, Any]]]] = [(stage, check_stage) for stage in spec.stages]
    checks += [(task, check_task) for task in spec.tasks]
    reports, mistakes, seen = {}, [], {}
    for job, check in checks:
        mistakes += missing_packages(job)
        model = job.model if isinstance(job, TaskSpec) else None
        # Models that read text alike need one check of a task between them.
        alike = (job.where, model.root.content, model.root.chat_template, *model.added_tokens) if model else job.id
        if alike in seen:
            continue
        seen[alike] = job.name
        try:
            reports[job.name] = report = check(job)
        except UserError as error:
            mistakes.append(f"{job.where}: {error}")
            continue
        say("\n".join([f"{job.name}: {report['summary']}", *(f"  warning: {line}" for line in report["warnings"])]))
    if mistakes:
        raise UserError("\n".join(dict.fromkeys(mistakes)))
    write_json(spec.output / "checks.json", reports)
    return {}
