defaults:
  - /loader@_here_: default
  - _self_

_target_: lit_prefetch.app.data.demo
# Drawn shapes in four classes, written once into the cache folder.
image_size: 32
cache: null
