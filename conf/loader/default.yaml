# What every option of `data` has: PrefetchDataModule's arguments.
_recursive_: false
_convert_: all
# Set a _target_ to use a dataset of your own, and add its arguments with a plus: +data.train.root=...
train: {_target_: null}
val: {_target_: null}
test: {_target_: null}
predict: {_target_: null}
sampler: ${oc.select:sampler,null}
batch_size: 64
eval_batch_size: null
eval_batch_sampler: {_target_: null}
drop_last: false
pad_ranks: false
seed: null
num_workers: auto
worker_type: auto
persistent_workers: auto
max_bad_samples: 0
overlap_epochs: true
depth: 4
device_depth: 2
transfer: true
timeout: null
report: true
trace: null
fuse: true
# gpu decodes JPEG files on the GPU, with the same bytes.
decode: cpu
log: true
