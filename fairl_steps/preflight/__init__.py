"""The step that finds mistakes before any GPU job starts."""
