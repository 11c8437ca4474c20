# No other layout can split its attention, so it shows context parallelism on a CPU.
hidden: 32
heads: 1
