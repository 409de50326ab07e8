"""A run through Snakemake: its rules, its receipts and what the terminal shows."""
