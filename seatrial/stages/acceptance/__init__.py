"""Acceptance: a contract, the pack of its evidence, and the judgement of each clause."""
