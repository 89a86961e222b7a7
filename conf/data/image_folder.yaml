defaults:
  - /loader@_here_: default
  - _self_

_target_: lit_prefetch.app.data.image_folder
# Holds train/ and val/, or class folders that val_fraction splits.
root: null
val_fraction: 0.1
image_size: 224
# Memory for decoded training images: auto, or a size such as 8GB.
cache: null
# For data behind a URL, such as s3://bucket/train: +data.storage_options.endpoint_url=...
storage_options: {}
retries: 8
read_timeout: 60
# Local disk for what was read, such as 200GB.
disk_cache: null
