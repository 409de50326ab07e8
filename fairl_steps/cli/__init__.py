"""The `fairl` command."""
