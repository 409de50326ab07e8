"""Translates a training recipe into a stage."""

import math
import os
import re
from pathlib import Path
from typing import Any

from fairl_steps.fai_rl.pipeline import Pipeline, lean
from fairl_steps.fai_rl.recipe import Recipe
from fairl_steps.fai_rl.rewards import TAGS_PROMPT, has_own_reward, rewards_of
from fairl_steps.files import read_json_or
from fairl_steps.settings import methods
from fairl_steps.settings.experiments import Wandb
from fairl_steps.settings.training import EarlyStopping, Lora

Values = dict[str, Any]
SETTINGS = {"sft": methods.Sft, "dpo": methods.Dpo, "ppo": methods.Ppo, "grpo": methods.Grpo, "gspo": methods.Gspo}


def _wording(recipe: Recipe, algorithm: str, entry: str) -> Values:
    """How a dataset's columns become rows."""

    def mapped(*roles: str) -> dict[str, str]:
        return {role: column for role in roles if (column := recipe[f"{entry}.{role}_column"])}

    if algorithm == "cpt":
        return {"columns": {"text": "text"} | mapped("text")}
    if algorithm == "sft":
        if recipe.peek("data.messages_column"):
            columns = {role: recipe[f"data.{role}_column"] for role in ("messages", "tools")}
            return {
                "columns": {role: name for role, name in columns.items() if name},
                "system": recipe["data.system_prompt"],
            }
        if recipe.peek("data.user_prompt"):
            keys = {"system": "system", "prompt": "user", "completion": "assistant"}
            return {ours: recipe[f"data.{theirs}_prompt"] for ours, theirs in keys.items()}
        text = recipe["data.system_prompt"]
        return {"text": text} if text else {"columns": mapped("text")}
    if algorithm in ("dpo", "ppo"):
        columns = mapped("prompt", "chosen", "rejected")
        if algorithm == "ppo" and recipe["data.prompt_column"]:
            columns["prompt"] = recipe["data.prompt_column"]
        if algorithm == "dpo":
            recipe.remark(
                "data.datasets",
                "pairs go through the chat template. With no prompt column, it is what both sides begin with.",
            )
        # Left to be recognised, so that a dataset may lack the prompt's column.
        return {"columns": {} if all(role == column for role, column in columns.items()) else columns}
    system = recipe["data.system_prompt"] or (None if has_own_reward(recipe) else TAGS_PROMPT)
    return {"columns": mapped("prompt", "answer"), "system": system and system.replace("{", "{{").replace("}", "}}")}


def _validation(recipe: Recipe, algorithm: str) -> tuple[float, Values]:
    """The share of rows to hold out, and the stage's keys for them."""
    if algorithm not in ("sft", "cpt", "dpo"):
        return 0, {}
    stopping, enabled = recipe["training.early_stopping"], recipe["training.eval_enabled"]
    stopping = recipe.release == "0.2" if stopping is None else stopping
    if not (stopping if enabled is None else enabled):
        return 0, {}
    keys = {"eval_steps": recipe["training.eval_steps"]}
    if stopping:
        recipe.accept("training.metric_for_best_model", "eval_loss", "loss")
        limits = {name: recipe[f"training.early_stopping_{name}"] for name in ("patience", "threshold")}
        keys["early_stopping"] = lean(limits, EarlyStopping) or True
    return recipe["training.eval_split_ratio"], keys


def _weights(recipe: Recipe, method: str) -> Values:
    for key, usual in {
        "low_cpu_mem_usage": True,
        "use_flash_attention": False,
        "ignore_mismatched_sizes": False,
    }.items():
        recipe.accept(f"model.{key}", usual)
    for key, usual_value in {"compute_dtype": "bfloat16", "quant_type": "nf4", "use_double_quant": True}.items():
        recipe.accept(f"model.bnb_4bit_{key}", usual_value)
    kinds = [kind for kind, bits in (("nf4", 4), ("int8", 8)) if recipe[f"model.load_in_{bits}bit"]]
    if len(kinds) > 1 or (kinds and not recipe.peek("model.use_lora")):
        key = "model.load_in_4bit" if "nf4" in kinds else "model.load_in_8bit"
        raise recipe.error(key, "quantised weights need `use_lora: true`, and only one of 4 and 8 bits.")
    if not recipe["model.use_lora"]:
        return {}
    recipe.accept("model.lora_bias", "none")
    lora = {
        name: recipe[f"model.lora_{name}"] for name in ("r", "alpha", "dropout", "target_modules", "exclude_modules")
    }
    if lora["dropout"] and method != "sft":
        recipe.remark("model.lora_dropout", "no effect, since this method compares passes and so runs without dropout.")
        lora["dropout"] = 0
    lora["target_modules"] = lora["target_modules"] or ["q_proj", "v_proj"]  # PEFT's choice for Llama and Qwen.
    lora["alpha"] = None if lora["alpha"] == 2 * lora["r"] else lora["alpha"]
    return {"lora": lean(lora, Lora) or True, "quantize": kinds[0] if kinds else None}


def _resources(recipe: Recipe, pipeline: Pipeline, quantized: bool) -> Values:
    key, resources = "training.deepspeed_config", {"gpus": pipeline.gpus} if pipeline.gpus > 1 else {}
    if not (name := recipe[key]):
        return resources
    given = read_json_or(Path(name), {}) if pipeline.for_command else {}
    zero, in_name = given.get("zero_optimization", {}), re.search(r"zero_?([123])", Path(name).name)
    if not (given or in_name):
        recipe.remark(key, "no effect, since no ZeRO stage could be read from it. Set `resources.strategy`.")
        return resources
    level = min(zero.get("stage", 0) if given else int(in_name[1]), 2 if quantized else 3)  # type: ignore[index]
    parts = {"optimizer": ("offload_optimizer", 1), "parameters": ("offload_param", 3)}
    offload = [
        ours for ours, (part, least) in parts.items() if level >= least and zero.get(part, {}).get("device") == "cpu"
    ]
    if not level or (pipeline.gpus == 1 and not offload):
        recipe.remark(key, "no effect, since with this and --num-gpus there is nothing to shard.")
        return resources
    read = "its ZeRO stage and offloading" if given else "the ZeRO stage in its name"
    recipe.remark(key, f"gives zero{level}, from {read}. The rest of DeepSpeed's settings follow from the stage.")
    return resources | {"strategy": f"zero{level}"} | ({"offload": offload} if offload else {})


def _grouped(recipe: Recipe, pipeline: Pipeline, algorithm: str, completions: int) -> Values:
    """GRPO's and GSPO's keys. In TRL a batch counts completions, and in fairl prompts."""
    size = recipe["training.num_generations"] or recipe["training.group_size"] or (8 if has_own_reward(recipe) else 4)
    prompts = max(1, completions // size)
    if completions % size:
        recipe.remark("training.gradient_accumulation_steps", f"a step takes {prompts} whole group(s) of {size}.")
    keys = {
        "rewards": rewards_of(recipe, pipeline),
        "batch_size": prompts,
        "group_size": size,
        "beta": recipe["training.beta"],
    }
    if algorithm == "gspo":
        passes, accumulated = recipe["training.steps_per_generation"], recipe["training.gradient_accumulation_steps"]
        keys |= {name: recipe[f"training.{name}"] for name in ("epsilon", "epsilon_high")}
        keys["minibatches"] = max(1, passes // accumulated)
        if passes % accumulated:
            reason = (
                f"counts forward passes, {accumulated} to a step, so a rollout feeds {keys['minibatches']} step(s)."
            )
            recipe.remark("training.steps_per_generation", reason)
        if recipe["training.importance_sampling_level"] == "token":
            keys["method"] = "grpo"
    return keys


def _ppo(recipe: Recipe, pipeline: Pipeline, common: Values) -> Values:
    key = "model.value_model_name"
    judge = pipeline.model(recipe, key, recipe[key] or recipe["model.base_model_name"])
    # FAI-RL gave this model a new head, and scored with that untrained.
    if all(entry.chosen_column and entry.rejected_column for entry in recipe.peek("data.datasets")):
        kept = (
            "data",
            "lora",
            "quantize",
            "batch_size",
            "max_length",
            "learning_rate",
            "max_steps",
            "precision",
            "resources",
        )
        stage = {"method": "reward", "from": judge} | {name: common.get(name) for name in kept}
        judge = pipeline.add("stages", "reward", lean(stage, methods.RewardModel))
        recipe.remark(
            key,
            f"is first trained on the data's pairs, as the stage `{judge}`, or its rewards would be random.",
        )
    else:
        recipe.remark(
            key,
            "has to be a trained reward model. To train one first, set chosen_column and rejected_column.",
        )
    names = {
        "gamma": "gamma",
        "gae_lambda": "lam",
        "epsilon": "cliprange",
        "value_clip": "cliprange_value",
        "value_weight": "vf_coef",
    }
    return {"rewards": [{"model": judge}], "critic": judge} | {
        ours: recipe[f"training.{key}"] for ours, key in names.items()
    }


def _trackers(recipe: Recipe, pipeline: Pipeline) -> None:
    if recipe.sections.wandb is None:
        recipe.remark("wandb", "is absent, so no curves are sent. FAI-RL sent them to the project `rl`.")
    elif not recipe["wandb.enabled"]:
        recipe.skip("wandb")
    else:
        settings = (
            lean({name: recipe[f"wandb.{name}"] for name in ("project", "entity", "name", "tags")}, Wandb) or True
        )
        if pipeline.config.setdefault("wandb", settings) != settings:
            recipe.remark("wandb", "an earlier recipe's project, entity, name and tags apply to the whole pipeline.")
        if key := recipe["wandb.api_key"]:
            pipeline.secret(recipe, "wandb.api_key", key, "WANDB_API_KEY")
        if recipe["wandb.base_url"] not in (None, "https://api.wandb.ai"):
            pipeline.environment["WANDB_BASE_URL"] = recipe["wandb.base_url"]
            if not pipeline.for_command:
                recipe.remark("wandb.base_url", "export it as WANDB_BASE_URL.")
    if not recipe["s3.enabled"]:
        recipe.skip("s3")
    elif not recipe["s3.bucket"]:
        raise recipe.error("s3.enabled", "there is nowhere to upload to. Set `s3.bucket`.")
    else:
        recipe.used |= {"s3.prefix", "s3.upload_final_model", "s3.upload_checkpoints"}
        recipe.accept("s3.delete_local_after_upload", False)
        pipeline.use_s3(recipe, "s3.")
        if not pipeline.for_command:
            recipe.remark("s3", "no effect, since a pipeline uploads nothing. Copy results/<name>/models yourself.")


def add_training(recipe: Recipe, pipeline: Pipeline) -> str:
    """Returns the stage's name."""
    for section in ("model", "data"):
        if recipe.peek(section) is None:
            raise recipe.error("training", f"a training recipe also needs the section `{section}`.")
    algorithm = recipe["training.algorithm"]
    method = "sft" if algorithm == "cpt" else algorithm
    pipeline.use_s3(recipe, "model.s3_")
    dtype = recipe["model.torch_dtype"]
    start = pipeline.model(
        recipe, "model.base_model_name", recipe["model.base_model_name"], dtype=dtype == "float32" and dtype
    )
    if dtype.endswith("16") and not recipe.peek("model.use_lora"):
        recipe.remark(
            "model.torch_dtype", "trained weights are kept in float32, since 16 bits lose AdamW's small updates."
        )

    share, validation = _validation(recipe, algorithm)
    data = []
    for entry in (f"data.datasets.{number}" for number in range(len(recipe.peek("data.datasets")))):
        pipeline.use_s3(recipe, f"{entry}.s3_")
        source = pipeline.source(recipe, f"{entry}.name", f"{entry}.split", f"{entry}.subset")
        data.append(pipeline.dataset(source | _wording(recipe, algorithm, entry) | {"validation": share}))

    batch = (
        recipe["training.per_device_train_batch_size"] * recipe["training.gradient_accumulation_steps"] * pipeline.gpus
    )
    steps = max(0, recipe["training.max_steps"])
    steps = math.ceil(steps / batch) if method == "ppo" else steps  # There it counts episodes.
    halves = recipe["training.bf16"], recipe["training.fp16"]
    weights, epochs, save_steps = (
        _weights(recipe, method),
        recipe["training.num_train_epochs"],
        recipe["training.save_steps"],
    )
    stage = {
        "method": method,
        "from": start,
        "data": data if data[1:] else data[0],
        **weights,
        **({"max_steps": steps} if steps else {"epochs": epochs}),
        "batch_size": batch,
        "max_length": recipe["data.max_length"],
        "learning_rate": recipe["training.learning_rate"],
        "schedule": "linear",
        "warmup": recipe["training.warmup_steps"],
        "precision": "auto" if halves[0] else "fp16" if halves[1] else "fp32",
        "gradient_checkpointing": None if recipe["training.gradient_checkpointing"] else False,
        "logging_steps": recipe["training.logging_steps"],
        "save_steps": save_steps,
        **validation,
        "resources": _resources(recipe, pipeline, bool(weights.get("quantize"))) or None,
    }
    if pipeline.for_command:  # The snapshots become the checkpoint folders.
        stage |= {"snapshot_steps": save_steps, "long_warmup": "allow"}
    if method == "dpo" and recipe.peek("training.beta"):
        stage["beta"] = recipe["training.beta"]
    elif method == "dpo" and "training.beta" in recipe.written:
        recipe.remark("training.beta", "DPO learns nothing at 0, so TRL's 0.1 applies, as it did in FAI-RL.")
    elif method in ("ppo", "grpo", "gspo"):
        stage["max_new_tokens"] = recipe["data.max_length"] - recipe["data.max_prompt_length"]
        if not 0 < stage["max_new_tokens"] < stage["max_length"]:
            raise recipe.error("data.max_prompt_length", "leaves no room for a completion. Keep it below `max_length`.")
        stage |= _ppo(recipe, pipeline, stage) if method == "ppo" else _grouped(recipe, pipeline, algorithm, batch)
    for key, usual in {"data.remove_unused_columns": False, "training.ddp_find_unused_parameters": False}.items():
        recipe.accept(key, usual)
    _trackers(recipe, pipeline)

    name = pipeline.add("stages", algorithm, lean(stage, SETTINGS[stage["method"]]))
    pipeline.outputs[os.path.normpath(recipe["training.output_dir"])] = name
    if not pipeline.for_command:
        recipe.remark("training.output_dir", f"the model is in results/<name>/models/{name} instead.")
    return name
