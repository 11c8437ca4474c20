# @package _global_
# 32k tokens of packed documents on two cores: two context ranks, for a model with one head.
defaults:
  - override /model: one_head
  - override /data: random

data:
  vocab: 4096  # a random document is this long on average
parallel:
  cp: 2
train:
  seq_len: 32768
  global_batch: 1
  steps: 10
  mask_documents: true
  val_sequences: 1
  validations: 1
scaling:
  enabled: false
pilot:
  enabled: false
