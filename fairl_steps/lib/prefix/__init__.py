"""The shared-prefix forward: tokens that several sequences begin with go through the model once."""
