"""From settings to jobs: fingerprints, paths and what Snakemake needs to schedule them."""
