"""FAI-RL's commands: its recipes become a config, and the results become its files."""

from fairl_steps.cli.fai_rl.commands import evaluate, infer, train

__all__ = ["evaluate", "infer", "train"]
