# PanGu-α 200B.
architecture: pangu
layers: 64
hidden: 16384
ffn: 65536
heads: 128
kv_heads: 128
vocab: 40000
positions: 1024
