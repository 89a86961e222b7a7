defaults:
  - /loader@_here_: default
  - _self_

_target_: lit_prefetch.app.data.token_files
# Each is a local path, a folder, a glob, a brace pattern, a list or a list file.
train_files: null
val_files: null
test_files: null
# The tokens in a sample.
length: 1024
# The type of a token, such as uint16 or uint32, for files that do not state it.
dtype: null
