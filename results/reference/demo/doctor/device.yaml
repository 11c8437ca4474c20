format: 1
name: AMD EPYC, 2 cores
basis: measured
aliases: []
reported_as:
- AMD EPYC, 2 cores
behaves_like: cpu
is_host: true
cores: 2
peak_tflops:
  fp32: 0.17428338749343597
memory_gib: 23.53781509399414
memory_gb_per_s: 19.44008948963103
launch_us: 3.0585366645633862
devices_per_node: 1
checkpoint_gb_per_s: 0.3423152418910594
sources:
  figures: Measured by `seatrial doctor` on 2026-12-25.
