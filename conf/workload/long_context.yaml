# @package _global_
# Llama 3.1 8B on 128k tokens of packed documents, for eight devices. Raise parallel.dp for more.
defaults:
  - override /model: llama3_1_8b
  - override /data: random

data:
  vocab: 32768  # a random document is this long on average
  random_tokens: 67108864
parallel:
  cp: 8
  zero: 3
  recompute: full
train:
  seq_len: 131072
  global_batch: 8
  micro_batch: 1
  steps: 30
  mask_documents: true
  val_sequences: 2
  validations: 1
  export: false
checkpoint:
  final: false
scaling:
  enabled: false
pilot:
  enabled: false
