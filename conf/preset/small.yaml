# @package _global_
# The largest real trial that suits two cores. It needs data.path and eval.path.
# A small vocabulary and short sequences give these tiny models several tokens a parameter and
# many steps. Without those, a ladder sees only the first rush of learning.
preset_name: small
data:
  vocab: 2048
scaling:
  widths: [32, 48, 64]
  tokens: [6.0e5, 1.2e6, 2.4e6]
  candidates: [64, 96]
pilot:
  tokens: 3.0e5
train:
  budget_flops: 1.5e13
  seq_len: 128
  global_batch: 16
  val_sequences: 512
