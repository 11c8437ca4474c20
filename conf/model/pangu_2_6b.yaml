# PanGu-α 2.6B.
architecture: pangu
layers: 32
hidden: 2560
ffn: 10240
heads: 32
kv_heads: 32
vocab: 40000
positions: 1024
