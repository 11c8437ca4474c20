"""The decoder on DeepSpeed. This package is the one place that works around it."""
