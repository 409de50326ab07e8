# SFT on a shop's chats, scored on every call of the held-out ones.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template: chatml_tools}

data:
  chats: {path: config/data/shop_chats.jsonl, validation: 40}

stages:
  sft: {method: sft, data: chats, lora: true, learning_rate: 1.0e-3, batch_size: 4}

evaluation:
  calls: {task: tool_calls, data: chats, max_new_tokens: 56}
