"""The inference step."""
