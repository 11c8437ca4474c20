# Written by scripts/fit_efficiency.py. docs/planning.md says what each constant means.
covered:
  a100:
    fsdp:
      devices: 128
      features: []
      params: [124525056.0, 64879214592.0]
      runs: 105
      scatter: 0.049
      seq_len: [512, 65536]
      zero: 3
    megatron:
      devices: 8
      features: [pp, tp]
      params: [8030261248.0, 8030261248.0]
      runs: 7
      scatter: 0.012
      seq_len: [8192, 8192]
      zero: 1
    megatron_unfused:
      devices: 2520
      features: [pp, tp]
      params: [1656949248.0, 1008091187200.0]
      runs: 13
      scatter: 0.03
      seq_len: [2048, 2048]
      zero: 0
  ascend_910b2:
    mindspeed:
      devices: 96
      features: [pp, tp]
      params: [619496448.0, 176305963008.0]
      runs: 18
      scatter: 0.118
      seq_len: [2048, 8192]
      zero: 1
  h100:
    fsdp:
      devices: 512
      features: []
      params: [1313853440.0, 64879214592.0]
      runs: 52
      scatter: 0.037
      seq_len: [512, 65536]
      zero: 3
    fsdp_compiled:
      devices: 256
      features: [cp, fp8, tp]
      params: [8030261248.0, 70553706496.0]
      runs: 12
      scatter: 0.079
      seq_len: [8192, 262144]
      zero: 3
    megatron:
      devices: 2304
      features: [cp, experts, fp8, latent, pp, tp]
      params: [8030261248.0, 671026404352.0]
      runs: 88
      scatter: 0.055
      seq_len: [2048, 8192]
      zero: 3
devices: [H100-96GB-500W, a100, a100_40gb, a800, ascend_910b2, b200, gb200, h100]
expert_scatter: 0.213
memory: [0.78, 1.41]
widths: {base: 0.14, beyond: 0.172, borrowed: 0.092, design: 0.212}
