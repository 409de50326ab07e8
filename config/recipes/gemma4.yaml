# Gemma 4 learns preferences with QLoRA on one GPU. Its towers are not quantised, and the merged model has them unchanged.
model: google/gemma-4-E4B-it

data:
  prefs: {path: trl-lib/ultrafeedback_binarized, validation: 500}

stages:
  dpo: {method: dpo, data: prefs, lora: true, quantize: nf4, batch_size: 32}

evaluation:
  mmlu: {task: mmlu, chat: true, gate: {max_drop: 0.02}}
