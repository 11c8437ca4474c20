format: 1
name: Ascend 910
basis: datasheet
aliases:
- ascend_910a
reported_as:
- Ascend 910A
behaves_like: ascend_910b2
is_host: false
peak_tflops:
  fp16: 256.0
memory_gib: 32.0
memory_gb_per_s: 1228.0
watts: 310.0
devices_per_node: 8
inside:
  kind: switch
  gb_per_s: 45.0
  latency_us: 5.0
  oversubscription: 1.0
between:
  kind: roce
  gb_per_s: 12.5
  latency_us: 10.0
  oversubscription: 1.0
sources:
  peak_tflops: Third-party copies of Huawei's figures. Other bins of this chip differ.
  memory_gib: npu-smi's output in public reports.
  memory_gb_per_s: Third-party reports. Unconfirmed.
  watts: Third-party copies of Huawei's figures.
  inside: Half of a reported 90 GB/s in both directions. Unconfirmed.
  between: One 100 Gbit/s port a device. Unconfirmed.
  latency_us: An assumption, usual for this kind of link.
