"""Starts, watches and stops workers."""
