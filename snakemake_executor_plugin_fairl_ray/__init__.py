"""Snakemake's executor `fairl-ray`. Snakemake finds its plugins by this package's name."""

from fairl_steps.core.workflow.ray_plugin import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
