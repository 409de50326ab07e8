"""The step that averages models which share a base."""
