_target_: lit_prefetch.app.timm_model.TimmClassifier
# A name that timm knows, a repository of the Hugging Face Hub, or local-dir:FOLDER.
name: resnet18.a1_in1k
pretrained: true
# null takes the dataset's classes, or else 1000.
num_classes: null
lr: 0.0005
weight_decay: 0.05
label_smoothing: 0.0
# The alpha of each, such as 0.2 and 1.0. With both, each batch gets one of them.
mixup: 0.0
cutmix: 0.0
