# SFT and DPO with LoRA on a 70B model, on eight 80 GB GPUs. With `quantize: nf4`, two are enough.
model: meta-llama/Llama-3.3-70B-Instruct

data:
  solutions: {path: nvidia/OpenMathInstruct-2, split: train_1M, template: openmathinstruct2, limit: 50000, validation: 500}
  prefs: {path: trl-lib/ultrafeedback_binarized, validation: 500}

stages:
  sft: {method: sft, data: solutions, lora: true, batch_size: 64, resources: &node {gpus: 8, strategy: fsdp}}
  dpo: {method: dpo, from: sft, data: prefs, lora: true, batch_size: 64, resources: *node}

export: [dpo]

evaluation:
  mmlu: {task: mmlu, resources: {gpus: 4, processes: 1}}
