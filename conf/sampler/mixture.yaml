_target_: lit_prefetch.samplers.Mixture
# One for each source: +sampler.weights.NAME=0.7
weights: {}
samplers: {}
keep_order: true
steps_per_epoch: null
