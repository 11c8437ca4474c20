# Written by scripts/fit_efficiency.py. docs/planning.md says what each constant means.
a100:
  fsdp: {attention: 0.39, experts: 0.903, fp8: 0.902, jitter: 0.0386, link: 0.591, matmul: 0.791, memory: 0.928, network: 0.893}
  fsdp_compiled: {attention: 0.457, experts: 0.903, fp8: 0.907, jitter: 0.0301, link: 0.568, matmul: 0.829, memory: 1.09, network: 0.897}
  megatron: {attention: 0.738, experts: 0.923, fp8: 0.891, jitter: 0.0248, link: 0.582, matmul: 0.816, memory: 1.05, network: 0.924}
  megatron_unfused: {attention: 0.331, experts: 0.913, fp8: 0.893, jitter: 0.0219, link: 0.385, matmul: 0.889, memory: 1.04, network: 0.913}
a100_40gb:
  fsdp: {attention: 0.38, experts: 0.903, fp8: 0.902, jitter: 0.0412, link: 0.301, matmul: 0.768, memory: 1.1, network: 0.894}
  fsdp_compiled: {attention: 0.456, experts: 0.903, fp8: 0.907, jitter: 0.0301, link: 0.568, matmul: 0.813, memory: 1.15, network: 0.897}
  megatron: {attention: 0.737, experts: 0.923, fp8: 0.891, jitter: 0.0248, link: 0.582, matmul: 0.799, memory: 1.11, network: 0.924}
  megatron_unfused: {attention: 0.335, experts: 0.913, fp8: 0.893, jitter: 0.0235, link: 0.55, matmul: 0.852, memory: 1.1, network: 0.913}
a800:
  fsdp: {attention: 0.38, experts: 0.903, fp8: 0.902, jitter: 0.0353, link: 0.507, matmul: 0.786, memory: 0.989, network: 0.894}
  fsdp_compiled: {attention: 0.457, experts: 0.903, fp8: 0.907, jitter: 0.0301, link: 0.568, matmul: 0.815, memory: 1.11, network: 0.897}
  megatron: {attention: 0.739, experts: 0.923, fp8: 0.891, jitter: 0.0251, link: 0.442, matmul: 0.791, memory: 1.05, network: 0.924}
  megatron_unfused: {attention: 0.336, experts: 0.913, fp8: 0.893, jitter: 0.0235, link: 0.55, matmul: 0.854, memory: 1.06, network: 0.913}
ascend_910b2:
  fsdp: {attention: 0.303, experts: 0.903, fp8: 0.902, jitter: 0.0353, link: 0.507, matmul: 0.906, memory: 0.229, network: 0.894}
  fsdp_compiled: {attention: 0.374, experts: 0.903, fp8: 0.907, jitter: 0.0301, link: 0.568, matmul: 0.921, memory: 0.257, network: 0.897}
  mindspeed: {attention: 0.666, experts: 0.923, fp8: 0.891, jitter: 0.0249, link: 0.524, matmul: 0.917, memory: 0.241, network: 0.924}
b200:
  fsdp: {attention: 0.224, experts: 0.912, fp8: 0.904, jitter: 0.0353, link: 0.507, matmul: 0.631, memory: 0.881, network: 0.894}
  fsdp_compiled: {attention: 0.284, experts: 0.912, fp8: 0.91, jitter: 0.0301, link: 0.568, matmul: 0.672, memory: 0.99, network: 0.897}
  megatron: {attention: 0.566, experts: 0.93, fp8: 0.893, jitter: 0.0254, link: 0.646, matmul: 0.635, memory: 0.96, network: 0.924}
  megatron_unfused: {attention: 0.193, experts: 0.922, fp8: 0.896, jitter: 0.0235, link: 0.55, matmul: 0.731, memory: 0.945, network: 0.913}
cpu:
  seatrial: {attention: 1.0, jitter: 0.194, latency: 3.7, launch: 3.59, link: 0.7, matmul: 1.0, memory: 1.43, network: 0.7, threads: 0.814}
gb200:
  fsdp: {attention: 0.225, experts: 0.917, fp8: 0.903, jitter: 0.0353, link: 0.507, matmul: 0.624, memory: 0.94, network: 0.894}
  fsdp_compiled: {attention: 0.284, experts: 0.917, fp8: 0.908, jitter: 0.0301, link: 0.568, matmul: 0.666, memory: 1.06, network: 0.897}
  megatron: {attention: 0.568, experts: 0.937, fp8: 0.89, jitter: 0.0237, link: 0.79, matmul: 0.614, memory: 1.18, network: 0.924}
  megatron_unfused: {attention: 0.193, experts: 0.926, fp8: 0.895, jitter: 0.0235, link: 0.55, matmul: 0.726, memory: 1.01, network: 0.913}
h100:
  fsdp: {attention: 0.212, experts: 0.914, fp8: 0.907, jitter: 0.0315, link: 0.242, matmul: 0.684, memory: 0.741, network: 0.894}
  fsdp_compiled: {attention: 0.296, experts: 0.914, fp8: 0.912, jitter: 0.0301, link: 0.568, matmul: 0.698, memory: 0.9, network: 0.897}
  megatron: {attention: 0.643, experts: 0.933, fp8: 0.899, jitter: 0.0248, link: 0.66, matmul: 0.698, memory: 0.759, network: 0.928}
  megatron_unfused: {attention: 0.202, experts: 0.924, fp8: 0.899, jitter: 0.0235, link: 0.55, matmul: 0.755, memory: 0.858, network: 0.913}
