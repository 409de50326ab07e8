# What each kind of job asks Slurm for. A job's own `resources` override these, and `--set-resources` overrides both.
# A job with GPUs gets `cpus_per_gpu` (4) and `memory_per_gpu` for each. docs/config.md describes the keys.

prepare: {cpus: 1, memory: 4GB, time: 1h}
adopt: {cpus: 1, memory: 48GB, time: 1h}
preflight: {cpus: 8, memory: 16GB, time: 1h}
teach: {gpus: 1, cpus: 8, memory_per_gpu: 48GB, time: 4h}
train: {gpus: 1, cpus: 8, memory_per_gpu: 48GB, time: 4h}
merge: {cpus: 8, memory: 48GB, time: 1h}
blend: {cpus: 8, memory: 48GB, time: 1h}
infer: {gpus: 1, cpus: 8, memory_per_gpu: 48GB, time: 4h}
score: {gpus: 1, cpus: 8, memory_per_gpu: 48GB, memory: 16GB, time: 4h}
evaluate: {gpus: 1, cpus: 8, memory_per_gpu: 48GB, time: 4h}
release: {cpus: 8, memory: 48GB, time: 1h}
overlap: {cpus: 1, memory: 8GB, time: 1h}
