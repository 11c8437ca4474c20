# PanGu-α 13B.
architecture: pangu
layers: 40
hidden: 5120
ffn: 20480
heads: 40
kv_heads: 40
vocab: 40000
positions: 1024
