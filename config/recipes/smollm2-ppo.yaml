# RLHF that a laptop can do. SFT teaches kind and curt replies alike, the reward model learns to prefer the kind ones,
# and PPO follows it. The second reward has no weight: it only counts kind replies, as a check on the first.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  replies: config/data/replies.jsonl
  pairs: {path: config/data/reply_pairs.jsonl, validation: 16}
  complaints: {path: config/data/complaints.jsonl, validation: 64}

stages:
  sft: {method: sft, data: replies, lora: true, learning_rate: 1.0e-3, batch_size: 8}
  rm: {method: reward, from: sft, data: pairs, lora: true, learning_rate: 5.0e-4, batch_size: 8}
  ppo:
    method: ppo
    from: sft
    data: complaints
    rewards: [{model: rm}, {name: regex, pattern: "Sorry|apolog|Thank", weight: 0, label: kind}]
    reward_normalization: running
    critic: rm
    critic_learning_rate: 1.0e-4
    lora: true
    learning_rate: 1.0e-4
    batch_size: 12
    max_new_tokens: 12
    max_steps: 16
    eval_steps: 4
