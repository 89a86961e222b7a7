defaults:
  - /loader@_here_: default
  - /storage@_here_: default
  - _self_

_target_: lit_prefetch.app.data.table
# A CSV, TSV, JSON Lines or Parquet file. Without val_table, val_fraction splits it.
table: null
val_table: null
val_fraction: 0.1
# The columns of file names and labels.
path: path
label: label
# The folder of the images; by default the table's own.
root: ""
suffix: ""
encoding: null
image_size: 224
cache: null
