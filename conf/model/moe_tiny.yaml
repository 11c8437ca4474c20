# A mixture of experts, small enough for a CPU.
layers: 4
hidden: 64
ffn: 96
heads: 4
kv_heads: 2
experts: 4
top_k: 2
capacity: 1.25
