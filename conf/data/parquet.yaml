defaults:
  - /loader@_here_: default
  - /storage@_here_: default
  - _self_

_target_: lit_prefetch.app.data.parquet
# Each is a path, a folder, a glob, a brace pattern, a list or a list file.
train_files: null
val_files: null
# Columns.
image: image
label: label
image_size: 224
cache: null
