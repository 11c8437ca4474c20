# DeepSeek-V3, without the module that predicts a second token.
layers: 61
hidden: 7168
ffn: 2048
heads: 128
kv_heads: 128
head_size: 192
rope_size: 64
value_size: 128
kv_rank: 512
q_rank: 1536
vocab: 129280
norm_eps: 1.0e-6
rope_scaling: {factor: 40, original_context: 4096, mscale: 1, mscale_all_dim: 1}
experts: 256
top_k: 8
shared_ffn: 2048
dense_layers: [0, 1, 2]
dense_ffn: 18432
scoring: sigmoid
gate_scale: 2.5
expert_groups: 8
top_groups: 4
bias_rate: 0.001
aux_weight: 0.0001
context: 4096
