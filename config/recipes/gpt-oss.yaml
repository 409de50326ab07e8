# GSPO on gpt-oss. Its MXFP4 experts are unpacked to bf16, so the weights take about 42 GB on each GPU.
# The reward reads only the final channel, and a reply that is still reasoning at `max_new_tokens` earns nothing.
model:
  path: openai/gpt-oss-20b
  template_variables: {reasoning_effort: low}

data:
  sums: {path: openai/gsm8k, subset: main, template: gsm8k, validation: 256}

stages:
  gspo:
    method: gspo
    data: sums
    rewards: [math]
    lora: {r: 4}  # Each of the 32 experts in a layer gets an adapter of this rank.
    batch_size: 16
    max_new_tokens: 1024
    resources: {gpus: 4, time: 24h}

evaluation:
  gsm8k: {task: gsm8k, max_new_tokens: 1024}
