"""Short runs choose the learning rate and correct the sweep's forecast."""
