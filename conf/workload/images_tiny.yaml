# @package _global_
# Captions of seeded pictures, on two cores. data.path gives it your own.
defaults:
  - override /model: llava_tiny
  - override /data: random

data:
  val_share: 0.1
train:
  seq_len: 40
  global_batch: 32
  steps: 200
  lr: 2.0e-3
