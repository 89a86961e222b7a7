_target_: lit_prefetch.samplers.AspectBuckets
# (height, width)
buckets: [[224, 224], [192, 256], [256, 192]]
