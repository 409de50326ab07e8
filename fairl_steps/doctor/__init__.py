"""The step that tries a cluster with a small job."""
