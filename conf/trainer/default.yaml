# Add any other Trainer argument with a plus: +trainer.gradient_clip_val=1
_target_: lightning.pytorch.Trainer
accelerator: auto
strategy: auto
devices: 1
num_nodes: 1
precision: 32-true
max_epochs: 10
max_steps: -1
limit_train_batches: null
limit_val_batches: null
val_check_interval: null
accumulate_grad_batches: 1
log_every_n_steps: 4
enable_progress_bar: true
enable_checkpointing: true
fast_dev_run: false
default_root_dir: ${hydra:runtime.output_dir}
