# TeleChat2-115B's proportions, small enough for a CPU.
layers: 4
hidden: 64
ffn: 320
heads: 8
kv_heads: 2
