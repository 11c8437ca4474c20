"""The sea trial for an LLM training cluster."""
