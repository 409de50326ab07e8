"""Scores of evaluations, and whether two models differ."""
