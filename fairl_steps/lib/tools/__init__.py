"""Episodes in which a model calls the user's tools between its turns."""
