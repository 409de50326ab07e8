# GRPO with LoRA on a 32B model, on eight 80 GB GPUs. vLLM shares them, and gets each new adapter as a file.
model: Qwen/Qwen2.5-32B-Instruct

data:
  sums: {path: openai/gsm8k, subset: main, template: gsm8k, validation: 256}

stages:
  grpo:
    method: grpo
    data: sums
    rewards: [math]
    lora: true
    backend: vllm
    batch_size: 64
    max_new_tokens: 1024
    resources: {gpus: 8, strategy: fsdp}

evaluation:
  gsm8k: {task: gsm8k, backend: vllm, resources: {gpus: 2}}
