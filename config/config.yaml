# yaml-language-server: $schema=schema.json
# The default run: teach a small model to turn an order into JSON. docs/config.md lists every key.
name: demo
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  orders: {path: config/data/orders.jsonl, prompt: &ask "Write this order as JSON: {sentence}", validation: 16}
  corrections: {path: config/data/corrections.jsonl, prompt: *ask, validation: 16}
  new_orders: {path: config/data/new_orders.jsonl, prompt: *ask}

stages:
  sft: {method: sft, data: orders, lora: {r: 16}, learning_rate: 5.0e-4, batch_size: 8}
  dpo:
    method: dpo
    from: sft
    data: corrections
    lora: {r: 16}
    learning_rate: 1.0e-4
    batch_size: 8
    loss_type: [sigmoid, sft] # the second term keeps the JSON intact while the first fixes the count

inference:
  examples: {data: new_orders, models: [base, dpo], limit: 8, max_new_tokens: 40}

evaluation:
  order_json: {task: exact_match, data: new_orders, max_new_tokens: 40}
  quiz: {task: multiple_choice, path: config/data/quiz.csv}
