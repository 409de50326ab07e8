# Llama-3.2-3B with every method, training all weights. lora.yaml and qlora.yaml build on this file.
# Run one method by naming it: snakemake --profile slurm grpo --configfile config/recipes/llama3-3b/full.yaml
name: llama3-3b-full
model: meta-llama/Llama-3.2-3B-Instruct

data:
  solutions: {path: nvidia/OpenMathInstruct-2, split: train_1M, template: openmathinstruct2, limit: 100000, validation: 500}
  prefs: {path: trl-lib/ultrafeedback_binarized, validation: 500}
  sums: {path: openai/gsm8k, subset: main, template: gsm8k, validation: 256}

stages:
  sft: {method: sft, data: solutions, batch_size: 64, resources: &node {gpus: 8, strategy: zero3}}
  dpo: {method: dpo, from: sft, data: prefs, batch_size: 64, resources: *node}
  ppo: &rl {method: ppo, from: sft, data: sums, rewards: [math], batch_size: 64, max_new_tokens: 512, resources: *node}
  grpo: {<<: *rl, method: grpo, batch_size: 32}
  gspo: {<<: *rl, method: gspo, batch_size: 32}

evaluation:
  mmlu: {task: mmlu}
  gsm8k: {task: gsm8k}
