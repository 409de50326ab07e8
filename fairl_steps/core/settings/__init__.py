"""Every key of the config: the one source of defaults, validation, schema and reference."""
