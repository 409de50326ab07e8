"""Scoring completions: one file per kind of reward."""
