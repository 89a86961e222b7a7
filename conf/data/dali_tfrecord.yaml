defaults:
  - /loader@_here_: default
  - _self_

_target_: lit_prefetch.app.data.dali_tfrecord
# Each is a path, a glob, a list or a list file.
train_files: null
val_files: null
test_files: null
image_size: 224
# A null is taken from the checkpoint or the model, or else is the usual value for ImageNet.
preprocess: {mean: null, std: null, crop_pct: null, crop_mode: null, interpolation: null}
# policy is rand, trivial or auto. flip and erasing are probabilities.
augment: {flip: 0.5, min_scale: 0.08, policy: null, color_jitter: 0.0, erasing: 0.0}
image_key: image/encoded
label_key: image/class/label
# 1 turns labels 1..1000 into 0..999.
label_offset: 0
num_threads: null
shuffle: true
# Records mixed at a time; null mixes them all.
shuffle_buffer: null
# partial or drop
last_batch: partial
# Your own DALI graph: {_target_: my.graph, _partial_: true}
graph: null
