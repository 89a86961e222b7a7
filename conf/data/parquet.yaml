defaults:
  - /loader@_here_: default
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
# For data behind a URL, such as s3://bucket/train: +data.storage_options.endpoint_url=...
storage_options: {}
retries: 8
read_timeout: 60
# Local disk for what was read, such as 200GB.
disk_cache: null
