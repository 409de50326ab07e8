extends: lora.yaml
name: llama3-3b-qlora

stages:
  sft: &qlora {quantize: nf4, micro_batch_tokens: 4096, resources: {gpus: 1}}
  dpo: *qlora
  ppo: *qlora
  grpo: *qlora
  gspo: *qlora
