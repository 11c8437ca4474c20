name: torchrun
