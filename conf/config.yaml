defaults:
  - _self_
  - data: demo
  - sampler: default
  - model: convnet
  - trainer: default

# fit, validate, test, predict, profile, check, preview or index
mode: fit
seed: 0
# The checkpoint to resume from, or to evaluate: a file, a URL, last or best.
ckpt_path: null
# The logged value that picks a fit's best checkpoint, and min or max. A null is val_top1, or your own model's val_loss.
best: {monitor: null, mode: null}
# The mode whose data is checked. A null checks the train, validation and test data.
check: {mode: null}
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

