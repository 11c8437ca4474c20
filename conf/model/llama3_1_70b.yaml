# Llama 3.1 70B.
layers: 80
hidden: 8192
ffn: 28672
heads: 64
kv_heads: 8
vocab: 128256
rope_base: 500000
rope_scaling:
  factor: 8
  ramp: [1.220703125e-4, 4.8828125e-4]  # 1 and 4 turns in 8,192 tokens
context: 8192
