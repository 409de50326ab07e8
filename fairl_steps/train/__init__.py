"""The training step: one file per method, with the loop that they share."""
