# The default run's DPO model as bf16 and as GGUF, each scored in the program that will serve it. docs/ship.md says how
# to get llama.cpp. Sixty questions can rule out only a large drop.
extends: ../config.yaml

release:
  half: {model: dpo, dtype: bfloat16, check: order_json, max_drop: 0.1}
  q8: {model: dpo, format: gguf, quantize: q8_0, check: order_json, max_drop: 0.1}
  q4: {model: dpo, format: gguf, quantize: q4_k_m, check: order_json, max_drop: 0.1}
