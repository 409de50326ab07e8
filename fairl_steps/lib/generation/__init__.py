"""Generating text: the built-in sampler, vLLM and endpoints."""
