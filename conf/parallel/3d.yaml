# Data, tensor and pipeline parallelism together, on eight ranks.
dp: 2
tp: 2
pp: 2
