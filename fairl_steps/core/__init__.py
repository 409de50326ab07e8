"""What every step builds on: settings, the plan, the store, and running a job. Nothing here imports torch."""
