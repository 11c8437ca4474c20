# @package _global_
# The whole trial in a few minutes on two cores, with nothing to download.
defaults:
  - override /data: demo
  - override /eval: demo

preset_name: demo
data:
  vocab: 1024
scaling:
  widths: [32, 48, 64]
  tokens: [5.0e4, 1.0e5, 2.0e5]
  candidates: [80, 96]
train:
  budget_flops: 2.0e12
  seq_len: 96
  global_batch: 8
