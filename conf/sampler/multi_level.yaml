_target_: lit_prefetch.samplers.MultiLevel
files_at_once: 8
steps_per_epoch: null
endless: false
