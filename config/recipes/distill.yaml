# The 360M model teaches the 135M one to work out sums, in three ways: by its text, by its distributions on that text,
# and by its distributions on the student's own replies. The students get the same prompts and the same number of steps.
model: HuggingFaceTB/SmolLM2-135M-Instruct
models:
  big: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  sums: {path: config/data/sums.csv, validation: 96}
  texts: {responses: {of: lessons}}
  held_out_texts: {responses: {of: exams}}

inference:
  lessons: {data: sums, split: train, limit: 96, models: big, max_new_tokens: 56}
  exams: {data: sums, split: validation, limit: 48, models: big, max_new_tokens: 56}

stages:
  sft: &common {method: sft, data: texts, lora: true, learning_rate: 5.0e-4, batch_size: 8, max_steps: 12}
  off_policy: {<<: *common, method: distill, teacher: big, teacher_top_k: 32}
  on_policy: {<<: *common, method: distill, teacher: big, on_policy: 1, divergence: reverse, max_new_tokens: 56}

evaluation:
  right: {task: gsm8k, data: sums, models: &all [base, big, sft, off_policy, on_policy], max_new_tokens: 56}
  like_the_teacher: {task: loss, data: held_out_texts, models: *all}
