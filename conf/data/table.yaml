defaults:
  - /loader@_here_: default
  - _self_

_target_: lit_prefetch.app.data.table
# A CSV, TSV, JSON Lines or Parquet file. Without val_table, val_fraction splits it.
table: null
val_table: null
test_table: null
val_fraction: 0.1
# The columns of file names and labels.
path: path
label: label
# The folder of the images; by default the table's own.
root: ""
suffix: ""
encoding: null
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
