_target_: lit_prefetch.samplers.MultiFold
num_folds: 2
