# A workstation. Each job claims its own GPUs, so no two fairl jobs share one, even across runs.
cores: all
keep-going: true
