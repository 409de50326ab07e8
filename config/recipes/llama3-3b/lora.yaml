extends: full.yaml
name: llama3-3b-lora

stages:
  sft: &lora {lora: {r: 16}, resources: {gpus: 2, strategy: ddp}}
  dpo: *lora
  ppo: *lora
  grpo: *lora
  gspo: *lora
