"""The step that fails a run whose gates do not hold."""
