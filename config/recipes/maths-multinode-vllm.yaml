# Maths RL on four nodes. Two GPUs of the first node serve rollouts with vLLM, and the other thirty train.
model: Qwen/Qwen2.5-7B-Instruct

data:
  problems: {path: nvidia/OpenMathInstruct-2, split: train_1M, template: openmathinstruct2, limit: 50000, validation: 500}

stages:
  grpo:
    method: grpo
    data: problems
    rewards: [math]
    backend: vllm
    batch_size: 120
    group_size: 8
    max_new_tokens: 2048
    max_length: 3072
    epsilon_high: 0.28
    mask_truncated: true
    resources: {nodes: 4, gpus: 8, rollout_gpus: 2, strategy: zero3, time: 24h}

evaluation:
  gsm8k: {task: gsm8k, backend: vllm, max_new_tokens: 1024}
