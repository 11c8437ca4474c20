# The shape that the speed benchmark trains.
hidden: 256
layers: 4
heads: 4
kv_heads: 2
ffn: 704
