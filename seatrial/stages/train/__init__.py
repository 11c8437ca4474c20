"""The full run, and the small runs that other stages order."""
