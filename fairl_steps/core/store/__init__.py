"""The store of finished results, its locks, and the links that lead into it."""
