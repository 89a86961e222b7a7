_target_: lit_prefetch.samplers.Identity
samples_per_identity: 4
