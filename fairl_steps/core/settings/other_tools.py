"""What to tell a user who writes a method or a key of TRL's, axolotl's or LLaMA-Factory's."""

from fairl_steps.core.settings.trainer_keys import REPLACED, matches

METHODS = {
    "rm reward_model": "Use `method: reward`.",
    "pt pretrain cpt": "Use `method: sft` on a dataset of raw text.",
    "lora qlora full": "That is no method here. Use `method: sft`, with `lora: true` and `quantize: nf4` as you need.",
    "ipo slic apo": "That is one of DPO's losses. Use `method: dpo` with its `loss_type`.",
    "dapo dr_grpo drgrpo cispo": "That is one of GRPO's losses. Use `method: grpo` with its `loss_type`.",
    "rloo": "Use `method: grpo` with `baseline: leave_one_out` and `scale_rewards: none`.",
    "gdpo": "Use `method: grpo` with `normalize_each_reward: true`.",
    "reinforce*": "Use `method: ppo` with `critic: none`.",
    "gkd kd distillation gold minillm": "Use `method: distill`, with a `teacher`.",
    "cpo": "fairl has no CPO. `orpo` and `simpo` also need no reference model.",
    "bco": "fairl has no BCO. `kto` also learns from single replies that are labelled good or bad.",
    "online_dpo xpo nash_md": "fairl has no online DPO. Make pairs of `responses` for `dpo`, or use `grpo`.",
    "prm": "fairl has no process reward models. `reward` scores whole replies.",
    "merge ties linear slerp soup": "Use `method: blend`, which is linear or TIES. Adapters are merged by themselves.",
}
KEYS = {
    "*packing pad_to_sequence_len group_by_length": "fairl never pads, so there is nothing to pack. Remove it.",
    "flash_att* attn_implementation sdp_attention": "Use a stage's `attention`. The default is torch's own kernel.",
    "load_in_4bit load_in_8bit quantization_bit": "Use a stage's `quantize: nf4`, or `int8`.",
    "adapter finetuning_type use_peft peft_config lora_r* lora_alpha lora_dropout lora_target*": (
        "Use a stage's `lora`, as in `lora: {r: 16}`."
    ),
    "use_dora peft_use_dora": "Use `lora: {dora: true}`.",
    "loraplus_*": "Use `lora: {b_lr_ratio: 16}`.",
    "base_model model_name_or_path": "Use `model`, at the top level.",
    "stage rl": "Use a `method` for each entry of `stages`.",
    "cutoff_len sequence_len": "Use a stage's `max_length`.",
    "template chat_template": "Use `model: {path: ..., chat_template: ...}`. The default is the model's own.",
    "val_size val_set_size": "Use a dataset's `validation`.",
    "train_on_inputs train_on_prompt": "Only replies are trained. To train on all of it, make it a dataset's `text`.",
    "pref_beta rl_beta orpo_alpha": "Use a stage's `beta`.",
    "simpo_gamma": "Use `gamma`.",
    "num_epochs": "Use a stage's `epochs`.",
    "lr_scheduler": "Use a stage's `schedule`.",
    "special_tokens new_special_tokens": "Use an SFT stage's `add_special_tokens`.",
    "reward_funcs": "Use `rewards`.",
    "environment_factory": "Use `environment`.",
} | {patterns: f"That is TRL's key. Use `{instead}`." for patterns, instead in REPLACED.items()}


def answer_for(word: str, table: dict[str, str]) -> str | None:
    return next((answer for patterns, answer in table.items() if matches(word.lower(), patterns)), None)
