"""LLM post-training as one reproducible Snakemake pipeline."""

from pathlib import Path

__version__ = "0.1.0"

_package = Path(__file__).parent
# Holds the Snakefile, its rules, the profiles and the sample config: inside an installed package, or a checkout.
PROJECT = _package / "project" if (_package / "project").is_dir() else _package.parent
SNAKEFILE = str(PROJECT / "Snakefile")
