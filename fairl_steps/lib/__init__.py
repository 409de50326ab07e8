"""Libraries that several steps use: data, models, the shared-prefix forward, generation, rewards and scores."""
