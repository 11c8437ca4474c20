preset_name: small
home: results
out: results/reference/corpus
experiment: seatrial
seed: 0
recipe: null
backend:
  name: cpu
device:
  name: null
launcher:
  name: local
  stop_seconds: 30.0
  ranks_per_node: null
  spares: 0
  setup: []
  python: null
  port: 29500
  hosts: []
  shell:
  - ssh
  - -oBatchMode=yes
  nodes: 1
  minutes: 60
  partition: null
  gres: null
  sbatch:
  - exclusive
doctor:
  enabled: true
  ranks: null
  seconds: 0.2
  slow_device: 0.85
  slow_link: 0.6
data:
  enabled: true
  source: folder
  path: CORPUS
  extra: []
  text_key: null
  exclude: []
  strict: false
  simplify: false
  boilerplate: true
  mask:
  - phone
  - id_number
  - email
  filters:
  - too_short
  - garbled
  - repetitive
  - advertising
  languages: null
  sensitive_words: null
  classifier: null
  classifier_limit: 0.5
  decontaminate: true
  deduplicate: true
  near_duplicate: 0.8
  repeated_paragraph: 3
  workers: null
  scheduler: null
  val_share: 0.02
  tokenizer: null
  vocab: 2048
  random_tokens: 4194304
  seed: 0
scaling:
  enabled: true
  design: grid
  budget_flops: null
  widths:
  - 32
  - 48
  - 64
  tokens:
  - 600000.0
  - 1200000.0
  - 2400000.0
  candidates:
  - 64
  - 96
  devices: null
  exam: true
  form: auto
  table: null
  exclude: null
  predict: null
pilot:
  enabled: true
  widths: null
  width: null
  tokens: 300000.0
  seeds: 3
  lr_factors:
  - 0.5
  - 1.0
  - 2.0
  batch_factors:
  - 0.5
  - 1.0
  - 2.0
  rank_by: loss
  mix:
    enabled: true
    floor: 0.125
    max_epochs: 4.0
  ablations: []
  gate: true
  max_miss: 0.2
plan:
  enabled: true
  choose: false
  devices: null
  layouts: 5
  usable_memory: 0.9
  oversubscription: null
  tokens: null
  price_per_device_hour: null
  restart_minutes: 15.0
  storage_gb_per_s: 20.0
  what_if:
  - 0.25
  - 0.5
  - 1.0
  - 2.0
  - 4.0
  - 8.0
  runs: null
model:
  architecture: llama
  hidden: null
  layers: null
  heads: null
  kv_heads: null
  gqa: true
  head_size: null
  ffn: null
  activation: swiglu
  tied: false
  vocab: null
  rope_base: 10000.0
  positions: null
  context: null
  experts: 0
  top_k: 2
  capacity: null
  aux_weight: 0.01
train:
  enabled: true
  budget_flops: 15000000000000.0
  steps: null
  seq_len: 128
  global_batch: 16
  micro_batch: null
  lr: null
  mix: null
  precision: null
  compile: null
  profile: false
  val_sequences: 512
  validations: 8
  optimizer:
    schedule: wsd
    warmup: 0.05
    decay: 0.3
    final_lr: 0.02
    beta1: 0.9
    beta2: 0.95
    weight_decay: 0.1
    clip: 1.0
  noise:
    embeddings: 0.0
    hidden: 0.0
parallel:
  dp: 1
  tp: 1
  pp: 1
  sp: 1
  ep: 1
  zero: null
  offload: false
  recompute: none
  overlap: false
  bucket_mib: 256.0
  tp_overlap: false
checkpoint:
  every: 200
  keep: 2
  local: null
  durable: null
  durable_every: 1
  durable_keep: 2
faults:
  max_restarts: 10
  isolate_after: 3
  hang_seconds: 30.0
  start_seconds: 1800.0
  on_nan: skip
  on_spike: report
  max_rollbacks: 3
  check_every: 1
  straggler_ratio: 1.35
drill:
  faults: null
  count: null
  mtbf_seconds: null
  seed: 0
projection:
  devices: 1024
  device_mtbf_hours: 50677.0
speedup:
  dp:
  - 1
  - 2
  steps: 20
posttrain:
  enabled: false
  model: null
  sft: null
  preferences: null
  template: null
  limit: null
  val_share: 0.1
  seq_len: 1024
  global_batch: 8
  micro_batch: null
  validations: 4
  select: 0.9
  synthesis:
    tree: null
    each: 4
    generator: null
    endpoint: null
    max_new_tokens: 256
    temperature: 0.5
  filter:
    enabled: true
    max_ifd: 1.0
    perplexity: 0.02
    learnability: 0.05
  tune:
    enabled: true
    epochs: null
    steps: null
    lr: null
  reward:
    enabled: true
    epochs: null
    steps: null
    lr: null
  sampling:
    enabled: true
    replies: 12
    prompts: 64
    max_new_tokens: 128
    temperature: 1.0
  dpo:
    enabled: true
    epochs: null
    steps: null
    lr: null
    beta: 0.1
    nll_weight: 1.0
eval:
  enabled: true
  name: ceval
  path: EXAM
  template: null
  model: null
  step: null
  split: val
  shots: 5
  subjects: null
  limit: null
  subject_names: chinese
  protocol: official
  cot: false
  max_new_tokens: 512
  chat: false
  rotations: false
  cloze: null
  graph: null
  graph_paths: 5
  graph_hops: 2
  every: 0
  ranks: null
  precision: fp32
  batch_tokens: 512
energy:
  pue: 1.0
  price_per_kwh: null
compare:
  baseline: null
  threshold: 0.93
  judge:
  - throughput
  loss_tolerance: null
  target_loss: null
  rank_by: null
multirun:
  parallel: 1
schedule:
  timezone: UTC
  nightly:
    cron: 0 2 * * *
    overrides: []
  weekly:
    cron: 0 6 * * 6
    overrides:
    - seed=0,1,2
  notify: failure
  port: 4200
report:
  enabled: true
  language: en
ui:
  host: 127.0.0.1
  port: 5000
