# How Snakemake drives Slurm. What differs between clusters is in site.yaml, and what jobs ask for in resources.yaml.
executor: slurm
jobs: 32
local-cores: 2
keep-going: true
latency-wait: 60
scheduler: greedy
slurm-status-command: squeue # works without accounting, too
slurm-init-seconds-before-status-checks: 2
seconds-between-status-checks: 2
