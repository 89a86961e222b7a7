_target_: lit_prefetch.app.model.ConvNet
# null takes the dataset's classes, or else 1000.
num_classes: null
width: 16
lr: 0.01
