# @package _global_
# An 8B model that captions seeded pictures, for eight devices. Raise parallel.dp for more.
defaults:
  - override /model: llava_8b
  - override /data: random

parallel:
  dp: 8
  zero: 2
train:
  seq_len: 272
  global_batch: 1024
  micro_batch: 16
  steps: 50
  validations: 1
  export: false
checkpoint:
  final: false
