defaults:
  - spec_defaults  # every key with its default, from the specs
  - _self_
  - backend: cpu
  - launcher: local
  - data: folder
  - model: ladder
  - parallel: single
  - eval: ceval
  - screen: quick
  - schedule: default
  - preset: demo
  - workload: null

home: ${oc.env:SEATRIAL_HOME,results}
