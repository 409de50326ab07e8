# How Snakemake drives Ray. It finds the cluster through RAY_ADDRESS, or on this machine.
executor: fairl-ray
jobs: 32
local-cores: 2
keep-going: true
latency-wait: 60
scheduler: greedy
seconds-between-status-checks: 2
