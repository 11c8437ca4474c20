"""The columns of a table of runs, under the names that trainers and their users give them."""

from seatrial.files.tables import column_name

MEASURED = "tokens_per_s_per_device"

# Megatron's flags, Hugging Face's config and arguments, usual abbreviations, and Chinese.
_NAMES = {
    "model": "model_name name 模型 模型名称",
    "source": "来源",
    "layers": "num_layers num_hidden_layers n_layers n_layer 层数",
    "hidden": "hidden_size d_model n_embd 隐藏维度 隐藏层维度 隐藏层大小",
    "heads": "num_attention_heads num_heads n_heads n_head 头数 注意力头数",
    "kv_heads": "num_query_groups num_key_value_heads num_kv_heads n_kv_heads kv头数",
    "head_size": "kv_channels head_dim 头维度",
    "ffn": "moe_ffn_hidden_size moe_intermediate_size ffn_hidden_size intermediate_size d_ff "
    "ffn维度 前馈维度 中间层维度",
    "gated_ffn": "swiglu 门控",
    "vocab": "vocab_size padded_vocab_size 词表 词表大小",
    "experts": "num_experts num_local_experts n_routed_experts 专家数",
    "top_k": "moe_router_topk num_experts_per_tok topk 激活专家数",
    "seq_len": "seq_length sequence_length max_seq_len max_seq_length seqlen seq 序列长度",
    "global_batch": "global_batch_size gbs 全局批大小 全局批次大小 全局批量",
    "micro_batch": "micro_batch_size per_device_train_batch_size mbs 微批大小 微批次大小 微批量",
    "device": "gpu npu gpu_type accelerator hardware 设备 设备型号 芯片 硬件 卡型",
    "devices": "world_size gpus npus num_gpus n_gpus num_devices #gpus #_gpus cards 卡数 设备数",
    "tp": "tensor_model_parallel_size tensor_parallel_size tensor_parallel 张量并行",
    "pp": "pipeline_model_parallel_size pipeline_parallel_size pipeline_parallel 流水线并行 "
    "流水并行",
    "dp": "data_parallel_size data_parallel 数据并行",
    "sp": "ulysses_sequence_parallel_size ulysses",
    "cp": "context_parallel_size context_parallel 上下文并行",
    "ep": "expert_model_parallel_size expert_parallel_size expert_parallel 专家并行",
    "etp": "expert_tensor_parallel_size",
    "interleave": "virtual_pipeline_model_parallel_size num_virtual_stages_per_pipeline_rank vpp "
    "vp 虚拟流水线 虚拟流水",
    "sequence_parallel": "序列并行",
    "zero": "zero_stage zero阶段",
    "distributed_optimizer": "use_distributed_optimizer 分布式优化器",
    "overlap": "overlap_grad_reduce overlap_comm 通信重叠",
    "tp_overlap": "tp_comm_overlap",
    "recompute": "recompute_granularity gradient_checkpointing activation_checkpointing 重计算",
    "compile": "torch_compile compiled 编译",
    "precision": "dtype torch_dtype 精度",
    "fp8": "",
    "stack": "trainer framework 框架 训练框架",
    "attention": "use_flash_attn 注意力实现",
    MEASURED: "tokens_per_s_per_gpu tokens_per_sec_per_gpu tokens_per_second_per_gpu tokens/s/gpu "
    "tokens/sec/gpu tokens/s/device tokens/s/p tgs 单卡吞吐 单卡吞吐量",
    "step_seconds": "seconds_per_step 单步秒数",
}

KNOWN = frozenset(_NAMES)
OTHER_NAMES = {
    column_name(spelt): ours
    for ours, others in _NAMES.items()
    for name in (ours, *others.split())
    for dashed in [name.replace("_", "-")]
    for spelt in (name, name.replace("_", " "), name.replace("/", " / "), dashed, f"--{dashed}")
    if spelt != ours
}
