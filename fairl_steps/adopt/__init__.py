"""The step that takes somebody else's adapter into the store, as if a stage had trained it."""
