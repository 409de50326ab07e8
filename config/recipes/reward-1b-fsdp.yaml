# A 1B reward model, sharded over one node with FSDP.
model: meta-llama/Llama-3.2-1B-Instruct

data:
  prefs: {path: trl-lib/ultrafeedback_binarized, validation: 1000}

stages:
  rm:
    method: reward
    data: prefs
    batch_size: 128
    max_length: 4096
    freeze_embeddings: true
    center_rewards_coefficient: 0.01
    resources: {gpus: 4, strategy: fsdp}
