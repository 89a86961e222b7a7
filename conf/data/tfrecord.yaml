defaults:
  - /loader@_here_: default
  - /storage@_here_: default
  - _self_

_target_: lit_prefetch.app.data.tfrecord
# Each is a path, a glob, a list or a list file.
train_files: null
val_files: null
image_size: 224
image_key: image/encoded
label_key: image/class/label
# 1 turns labels 1..1000 into 0..999.
label_offset: 0
cache: null
