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
  fp32: 0.16496798775257385
memory_gib: 23.53781509399414
memory_gb_per_s: 22.46799369518289
launch_us: 3.2045091635761005
devices_per_node: 1
checkpoint_gb_per_s: 0.4674549251348436
sources:
  figures: Measured by `seatrial doctor` on 2026-12-25.
