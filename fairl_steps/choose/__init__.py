"""The step that picks the best of several stages."""
