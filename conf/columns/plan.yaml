# A table for `plan.runs`: Megatron's flags, Hugging Face's keys, abbreviations and Chinese.
model: [model_name, name, 模型, 模型名称]
source: [来源]
layers: [num_layers, num_hidden_layers, n_layers, n_layer, 层数]
hidden: [hidden_size, d_model, n_embd, 隐藏维度, 隐藏层维度, 隐藏层大小, hidden_dim]
heads: [num_attention_heads, num_heads, n_heads, n_head, 头数, 注意力头数, attention_heads]
kv_heads: [num_query_groups, num_key_value_heads, num_kv_heads, n_kv_heads, kv头数]
head_size: [kv_channels, head_dim, 头维度]
ffn: [moe_ffn_hidden_size, moe_intermediate_size, ffn_hidden_size, intermediate_size,
  d_ff, ffn维度, 前馈维度, 中间层维度]
gated_ffn: [swiglu, 门控]
vocab: [vocab_size, padded_vocab_size, 词表, 词表大小]
experts: [num_experts, num_local_experts, n_routed_experts, 专家数]
top_k: [moe_router_topk, num_experts_per_tok, topk, 激活专家数]
seq_len: [seq_length, sequence_length, max_seq_len, max_seq_length, seqlen, seq, 序列长度]
global_batch: [global_batch_size, gbs, 全局批大小, 全局批次大小, 全局批量, 全局批次]
micro_batch: [micro_batch_size, per_device_train_batch_size, mbs, 微批大小, 微批次大小, 微批量, 微批次]
device: [gpu, npu, gpu_type, accelerator, hardware, 设备, 设备型号, 芯片, 硬件, 卡型, gpu_model,
  gpu型号]
devices: [world_size, gpus, npus, num_gpus, n_gpus, num_devices, "#gpus", "#_gpus",
  cards, 卡数, 设备数, gpu_count, number_of_gpus, gpu数, gpu数量, 总卡数]
tp: [tensor_model_parallel_size, tensor_parallel_size, tensor_parallel, 张量并行, tp_size,
  tp_degree, tensor_parallelism, tensor_parallel_degree, 张量并行度, 张量并行数, 张量并行大小,
  tensor_model_parallel]
pp: [pipeline_model_parallel_size, pipeline_parallel_size, pipeline_parallel, 流水线并行,
  流水并行, pp_size, pp_degree, pipeline_parallelism, pipeline_parallel_degree, 流水线并行度,
  流水线并行数, 流水线并行大小, pipeline_model_parallel, pipeline_stages, 流水并行度]
dp: [data_parallel_size, data_parallel, 数据并行, dp_size, dp_degree, data_parallelism,
  data_parallel_degree, 数据并行度, 数据并行数, 数据并行大小]
sp: [ulysses_sequence_parallel_size, ulysses, sp_size]
cp: [context_parallel_size, context_parallel, 上下文并行, cp_size, cp_degree,
  context_parallelism, context_parallel_degree, 上下文并行度, 上下文并行数, 上下文并行大小]
ep: [expert_model_parallel_size, expert_parallel_size, expert_parallel, 专家并行, ep_size,
  ep_degree, expert_parallelism, expert_parallel_degree, 专家并行度, 专家并行数, 专家并行大小]
etp: [expert_tensor_parallel_size]
interleave: [virtual_pipeline_model_parallel_size, num_virtual_stages_per_pipeline_rank,
  vpp, vp, 虚拟流水线, 虚拟流水, vpp_size, virtual_pipeline]
sequence_parallel: [序列并行]
zero: [zero_stage, zero阶段]
distributed_optimizer: [use_distributed_optimizer, 分布式优化器]
overlap: [overlap_grad_reduce, overlap_comm, 通信重叠]
tp_overlap: [tp_comm_overlap]
recompute: [recompute_granularity, gradient_checkpointing, activation_checkpointing,
  重计算, activation_recompute, recomputation, 激活重计算]
compile: [torch_compile, compiled, 编译]
precision: [dtype, torch_dtype, 精度]
fp8: []
stack: [trainer, framework, 框架, 训练框架]
attention: [use_flash_attn, 注意力实现]
tokens_per_s_per_device: [tokens_per_s_per_gpu, tokens_per_sec_per_gpu,
  tokens_per_second_per_gpu, tokens/s/gpu, tokens/sec/gpu, tokens/s/device, tokens/s/p,
  tgs, 单卡吞吐, 单卡吞吐量, throughput (tokens/s/gpu), 吞吐量(tokens/s/gpu)]
step_seconds: [seconds_per_step, 单步秒数, step_time (s), iteration_time (s), 单步耗时 (s),
  单步时间 (s), step_time_s, 单步耗时(秒)]
step_ms: [step_time (ms), iteration_time (ms), 单步耗时 (ms), 单步时间 (ms), step_time_ms,
  elapsed time per iteration (ms), 单步耗时(毫秒)]
