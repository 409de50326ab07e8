# A sweep of SFT's learning rate and rank, then DPO from whichever variant validates best.
extends: ../config.yaml

stages:
  sft: {sweep: {learning_rate: [1.0e-4, 5.0e-4], lora.r: [4, 16]}, max_steps: 16}
  dpo: {from: best_sft, max_steps: 16, snapshots: 1}

best:
  best_sft: sft

evaluation:
  order_json: {curve: true, gate: {max_drop: 0.05, against: parent, models: dpo}}
