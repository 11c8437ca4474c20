# TeleChat2-7B, published at a sequence of 8,192.
layers: 30
hidden: 4096
ffn: 12288
heads: 32
kv_heads: 32
vocab: 131072
