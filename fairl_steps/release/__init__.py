"""The step that makes a model for shipping, and checks it against its source."""
