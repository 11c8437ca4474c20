# @package _global_
# Speed alone: a fixed shape on random tokens.
defaults:
  - override /data: random
  - override /model: bench

preset_name: bench
data:
  vocab: 8192
scaling:
  enabled: false
pilot:
  enabled: false
train:
  steps: 60
  seq_len: 256
  global_batch: 8
  lr: 1.0e-3
  compile: true
  val_sequences: 8
  validations: 1
eval:
  enabled: false
