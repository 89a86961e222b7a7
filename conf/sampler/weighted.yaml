_target_: lit_prefetch.samplers.Weighted
# One for each sample; null balances the classes.
weights: null
num_samples: null
replacement: true
