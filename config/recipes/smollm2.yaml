# The whole pipeline on real data, sized for a laptop. Remove the limits and `subjects` on a GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  demos: {path: tatsu-lab/alpaca, limit: 144, validation: 16}
  prefs: {path: trl-lib/ultrafeedback_binarized, limit: 80, validation: 12}

stages:
  sft: {method: sft, data: demos, lora: true, batch_size: 8, max_length: 768, eval_steps: 8}
  dpo: {method: dpo, from: sft, data: prefs, lora: true, learning_rate: 5.0e-5, batch_size: 8, max_length: 768, eval_steps: 9}

inference:
  answers: {data: demos, split: validation, models: [base, dpo], max_new_tokens: 64}

evaluation:
  mmlu: {task: mmlu, path: cais/mmlu, shots: 5, subjects: [global_facts, management, world_religions]}
