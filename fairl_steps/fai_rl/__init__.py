"""Translates FAI-RL's recipes into configs, and results into the files that its commands wrote."""
