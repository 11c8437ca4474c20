"""Records and rules that every layer shares. Nothing here imports torch."""
