name: A100 SXM4 40 GB
reported_as: [NVIDIA A100-SXM4-40GB]
behaves_like: a100
peak_tflops: {bf16: 312, fp16: 312, fp32: 19.5}
memory_gib: 40
memory_gb_per_s: 1555
watts: 400
inside: {kind: switch, gb_per_s: 300, latency_us: 5}
between: {kind: infiniband, gb_per_s: 25, latency_us: 10}
sources:
  behaves_like: The same chip, with less and slower memory.
  peak_tflops: NVIDIA's A100 datasheet, through third-party copies.
  memory_gib: NVIDIA's A100 datasheet, through third-party copies.
  memory_gb_per_s: NVIDIA's A100 datasheet, through third-party copies.
  watts: NVIDIA's A100 datasheet, through third-party copies.
  inside: Half of the datasheet's NVLink figure, which counts both directions.
  between: One 200 Gbit/s port a device, a usual build. Yours may differ.
  latency_us: An assumption, usual for this kind of link.
