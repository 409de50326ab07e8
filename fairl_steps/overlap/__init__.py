"""The step that looks for evaluation questions in training data."""
