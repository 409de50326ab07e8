"""The evaluation step: one file per kind of task."""
