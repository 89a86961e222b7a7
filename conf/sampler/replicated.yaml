_target_: lit_prefetch.samplers.Replicated
shuffle: true
