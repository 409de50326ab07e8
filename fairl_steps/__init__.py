"""LLM post-training as one reproducible Snakemake pipeline."""

__version__ = "0.1.0"
