# An example. Its limits are placeholders for those of your own contract.
cluster: 32 nodes of 8 Ascend 910Bs
device: ascend_910b2
devices: 256
clauses:
  - {metric: screen/nodes_failed, at_most: 0, hours: 1}
  - {metric: doctor/all_reduce_gb_per_s, at_least: 100 GB/s}
  - {workload: dense_8b_tiny, metric: numerics/failed_checks, at_most: 0}
  - {workload: dense_8b, metric: train/sustained_tokens_per_s_per_device, at_least: 2500}
  - {workload: dense_70b, metric: train/sustained_tokens_per_s_per_device, at_least: 250}
  - {workload: moe_30b, metric: train/sustained_tokens_per_s_per_device, at_least: 1200}
  - {workload: long_context, metric: train/sustained_tokens_per_s_per_device, at_least: 500}
  - {workload: images, metric: train/sustained_tokens_per_s_per_device, at_least: 2000}
  - {workload: dense_8b, metric: speedup/weak_efficiency, at_least: 90%}
  - {workload: dense_8b, metric: stability/recovery_seconds, at_most: 15 min}
  - {workload: dense_8b, metric: stability/steady_goodput, at_least: 98%, hours: 72}
