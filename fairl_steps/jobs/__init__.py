"""What every step shares when it runs: the store, locks, launching and failure records."""
