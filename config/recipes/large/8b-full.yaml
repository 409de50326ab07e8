# SFT and DPO on all weights of an 8B model, on one node of eight 80 GB GPUs.
model: meta-llama/Llama-3.1-8B-Instruct

data:
  solutions: {path: nvidia/OpenMathInstruct-2, split: train_1M, template: openmathinstruct2, limit: 200000, validation: 500}
  prefs: {path: trl-lib/ultrafeedback_binarized, validation: 500}

stages:
  sft: {method: sft, data: solutions, batch_size: 128, resources: &node {gpus: 8, strategy: fsdp}}
  dpo: {method: dpo, from: sft, data: prefs, batch_size: 128, resources: *node}

evaluation:
  mmlu: {task: mmlu}
