"""Runs a model's code against a row's tests, in a sandbox."""
