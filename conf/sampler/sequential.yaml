_target_: lit_prefetch.samplers.Sequential
