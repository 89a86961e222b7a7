defaults:
  - /loader@_here_: default
  - _self_

_target_: lit_prefetch.app.data.demo
# Drawn shapes in four classes, written once into the cache folder.
image_size: 32
# A null is taken from the checkpoint or the model, or else is the usual value for ImageNet.
preprocess: {mean: null, std: null, crop_pct: null, crop_mode: null, interpolation: null}
# policy is rand, trivial or auto. flip and erasing are probabilities.
augment: {flip: 0.5, min_scale: 0.6, policy: null, color_jitter: 0.0, erasing: 0.0}
cache: null
