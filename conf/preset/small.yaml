# @package _global_
# The largest real trial that suits two cores. It needs data.path and eval.path.
preset_name: small
data:
  vocab: 4096
scaling:
  widths: [32, 48, 64, 96]
  tokens: [5.0e5, 1.0e6, 2.0e6]
  candidates: [96, 128]
train:
  budget_flops: 3.5e13
  seq_len: 256
  global_batch: 8
  val_sequences: 256
