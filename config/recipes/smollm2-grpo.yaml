# RL that a laptop can do: the model learns to get to the result of a sum within twelve tokens.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  sums: {path: config/data/sums.csv, validation: 96}

stages:
  rl:
    method: grpo
    data: sums
    rewards: [math]
    lora: true
    learning_rate: 2.0e-4
    batch_size: 4
    group_size: 8
    max_new_tokens: 12
    max_steps: 32
    eval_steps: 8

evaluation:
  held_out: {task: gsm8k, data: sums, max_new_tokens: 12}
