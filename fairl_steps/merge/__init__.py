"""The step that turns a chain of adapters into a plain model folder."""
