defaults:
  - _self_
  - data: demo
  - sampler: default
  - model: convnet
  - trainer: default

# fit, validate, test, predict, profile, check, preview or index
mode: fit
seed: 0
# The checkpoint to resume from, or to evaluate: a file, a URL, or last.
ckpt_path: null
predictions_path: predictions.pt
profile:
  split: train
  seconds: 2.0
  workers: null
  worker_types: null
preview:
  split: train
  path: preview.png
  max_images: 64

hydra:
  job:
    name: lit-prefetch
  help:
    app_name: lit-prefetch

