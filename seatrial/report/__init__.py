"""A run's result, shown in the terminal and as one HTML page."""
