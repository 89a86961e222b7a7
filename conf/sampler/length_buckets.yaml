_target_: lit_prefetch.samplers.LengthBuckets
# One for each sample; null takes the dataset's `lengths`.
lengths: null
max_tokens: 4096
