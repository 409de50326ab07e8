# SFT shows the model how to call a calculator, and GRPO teaches it that calling pays.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template: chatml_tools}

data:
  demos: config/data/calculator_demos.jsonl
  products: {path: config/data/products.jsonl, validation: 64}

stages:
  sft: {method: sft, data: demos, lora: true, learning_rate: 1.0e-3, batch_size: 8}
  rl:
    method: grpo
    from: sft
    data: products
    tools: ["config/data/tools.py:calculator"]
    max_turns: 3
    rewards: [math]
    dynamic_sampling: true
    max_refills: 1
    lora: true
    learning_rate: 2.0e-4
    batch_size: 4
    group_size: 6
    max_new_tokens: 48
    max_steps: 6
    eval_steps: 6

evaluation:
  with_calculator:
    task: gsm8k
    data: products
    tools: ["config/data/tools.py:calculator"]
    max_turns: 3
    max_new_tokens: 48
    temperature: 0.7
