# PanGu-α's architecture, small enough for a CPU.
architecture: pangu
layers: 4
hidden: 64
heads: 4
