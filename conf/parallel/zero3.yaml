# Two ranks, each with half of the weights, gradients and optimizer state.
dp: 2
zero: 3
