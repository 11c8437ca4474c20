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
  tokens: [7.5e4, 1.5e5, 3.0e5]
  candidates: [64, 96]
pilot:
  ablations: [cleaning]
train:
  budget_flops: 1.6e12
  seq_len: 160
  global_batch: 4
