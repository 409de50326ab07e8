# The model teaches itself: sample, keep each prompt's best for SFT, and pair best with worst for DPO.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  sums: {path: config/data/sums.csv, validation: 96}
  kept: {responses: {of: samples, rewards: [math], keep: best, min_reward: 1, cut_off: keep}}
  pairs: {responses: {of: samples, rewards: [math], keep: pairs, cut_off: keep}}

inference:
  samples: {data: sums, split: train, models: [base], temperature: 1.0, samples: 8, max_new_tokens: 12}

stages:
  sft: {method: sft, data: kept, lora: true, learning_rate: 5.0e-4, batch_size: 8}
  dpo: {method: dpo, from: sft, data: pairs, lora: true, learning_rate: 5.0e-5, batch_size: 8}

evaluation:
  held_out: {task: gsm8k, data: sums, max_new_tokens: 12}
