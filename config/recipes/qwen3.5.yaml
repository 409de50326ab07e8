# Qwen3.5 learns worked solutions, and then goes on by RL. Its vision tower stays as it is, and is in the merged model.
model:
  path: Qwen/Qwen3.5-4B
  template_variables: {enable_thinking: false}

data:
  solutions: {path: nvidia/OpenMathInstruct-2, split: train_1M, template: openmathinstruct2, limit: 20000, validation: 200}
  sums: {path: openai/gsm8k, subset: main, template: gsm8k, validation: 256}

stages:
  sft: {method: sft, data: solutions, lora: true, batch_size: 32}
  grpo: {method: grpo, from: sft, data: sums, lora: true, rewards: [math], batch_size: 16, max_new_tokens: 512}

evaluation:
  gsm8k: {task: gsm8k}
  mmlu: {task: mmlu}
