defaults:
  - /loader@_here_: default
  - _self_

_target_: lit_prefetch.app.data.parquet
# Each is a path, a folder, a glob, a brace pattern, a list or a list file.
train_files: null
val_files: null
test_files: null
# Columns.
image: image
label: label
image_size: 224
# A null is taken from the checkpoint or the model, or else is the usual value for ImageNet.
preprocess: {mean: null, std: null, crop_pct: null, crop_mode: null, interpolation: null}
# policy is rand, trivial or auto. flip and erasing are probabilities.
augment: {flip: 0.5, min_scale: 0.08, policy: null, color_jitter: 0.0, erasing: 0.0}
cache: null
# For data behind a URL, such as s3://bucket/train: +data.storage_options.endpoint_url=...
storage_options: {}
retries: 8
read_timeout: 60
# Local disk for what was read, such as 200GB.
disk_cache: null
