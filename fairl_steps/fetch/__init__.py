"""The step that downloads a model, on the submitting host."""
