# Any machine with two idle cores should meet this. `make accept` runs it.
cluster: this machine
devices: 1
workloads:
  dense_8b_tiny: ["drill.faults=[kill]"]
clauses:
  - {metric: screen/nodes_failed, at_most: 0, minutes: 0.2}
  - {workload: dense_8b_tiny, metric: numerics/failed_checks, at_most: 0}
  - {workload: dense_8b_tiny, metric: train/sustained_tokens_per_s_per_device, at_least: 5000 tokens/s}
  - {workload: dense_8b_tiny, metric: stability/steady_goodput, at_least: 80%, minutes: 0.25}
  - {workload: dense_8b_tiny, metric: stability/recovery_seconds, at_most: 60 s}
  - {metric: doctor/all_reduce_gb_per_s, at_least: 0.1 GB/s}
