# Repairs forgetting. Trained on nothing but orders, the model answers everything with an order. This finds the blend
# of base and trained that is best at orders while it keeps its sums, and confirms that on questions it has not seen.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  orders: {path: config/data/orders.jsonl, prompt: "{sentence}", limit: 160, validation: 64}
  new_orders: {path: config/data/new_orders.jsonl, prompt: "{sentence}", limit: 30}
  sums: {path: config/data/sums.csv, validation: 64}

stages:
  sft: {method: sft, data: orders, lora: true, learning_rate: 1.0e-3, batch_size: 4}
  mild: {method: blend, of: [base, sft], sweep: {weight: [0.4, 0.55, 0.7]}}

best:
  repaired: {of: mild, by: orders, gate: {evaluation: sums, max_drop: 0.1}}

evaluation:
  orders: {task: exact_match, data: orders, max_new_tokens: 36}
  sums: {task: gsm8k, data: sums, max_new_tokens: 36}
  other_orders: {task: exact_match, data: new_orders, models: &confirmed [base, sft, repaired], max_new_tokens: 36}
  other_sums: {task: gsm8k, data: sums, split: train, limit: 64, models: *confirmed, max_new_tokens: 36}
