"""Prefect flows: the order of the stages, and the services around a run."""
