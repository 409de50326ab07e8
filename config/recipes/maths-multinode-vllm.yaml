# Maths RL on four nodes. Each GPU takes turns: it serves rollouts with vLLM, and then trains on them.
model: Qwen/Qwen2.5-7B-Instruct

data:
  problems: {path: nvidia/OpenMathInstruct-2, split: train_1M, template: openmathinstruct2, limit: 50000, validation: 500}

stages:
  grpo:
    method: grpo
    data: problems
    rewards: [math]
    backend: vllm
    batch_size: 128
    group_size: 8
    max_new_tokens: 2048
    max_length: 3072
    epsilon_high: 0.28
    mask_truncated: true
    resources: {nodes: 4, gpus: 8, strategy: zero3, time: 24h}

evaluation:
  gsm8k: {task: gsm8k, backend: vllm, max_new_tokens: 1024}
