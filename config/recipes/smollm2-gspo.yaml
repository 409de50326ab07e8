# The GRPO recipe with GSPO's objective: each rollout of 16 prompts feeds four steps.
extends: smollm2-grpo.yaml

stages:
  rl: {method: gspo}
