"""After pre-training: synthesis, supervised tuning, a reward model, and DPO."""
