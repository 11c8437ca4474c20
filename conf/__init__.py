"""Hydra's config groups. Defaults live in the specs; these files hold what differs."""
