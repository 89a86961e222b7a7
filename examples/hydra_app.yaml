defaults:
  - data: demo
  - sampler: default
  - _self_

epochs: 1
# The DataModule needs no callback; this shows how one is configured.
callback:
  _target_: lit_prefetch.PrefetchCallback
  depth: 8

hydra:
  searchpath: [pkg://lit_prefetch.conf]
