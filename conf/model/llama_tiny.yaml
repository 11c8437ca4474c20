# The 1B shape's proportions, small enough for a CPU.
layers: 4
hidden: 64
ffn: 256
heads: 8
kv_heads: 2
rope_base: 500000
