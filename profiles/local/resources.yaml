# The GPUs and cores that each kind of job takes, as far as this machine has them.
# A job's own `resources` override these, and `--set-resources` overrides both. docs/config.md describes the keys.

prepare: {cpus: 1}
adopt: {cpus: 1}
preflight: {cpus: 8}
teach: {gpus: 1, cpus: 8}
train: {gpus: 1, cpus: 8}
merge: {cpus: 8}
blend: {cpus: 8}
infer: {gpus: 1, cpus: 8}
score: {gpus: 1, cpus: 8}
evaluate: {gpus: 1, cpus: 8}
release: {cpus: 8}
overlap: {cpus: 1}
