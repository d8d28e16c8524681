# python examples/image_finetune.py fit --config examples/image_finetune.yaml
seed_everything: 0
model:
  pretrained: facebook/dinov2-small
  image_size: 56  # 4 x 4 patches, for a CPU. On a GPU use 224, and all the data.
  mixup: 0.2
  train_loss: {name: cross_entropy, options: {label_smoothing: 0.1}}
  optimizer:
    name: adamw
    lr: 1e-4
    weight_decay: 0.05
    no_decay: auto
    layer_decay: 0.8
    clip_norm: 1.0
    groups:
      head: {params: "head.*", lr_scale: 10}
    scheduler: {name: cosine, warmup: 10%, options: {min_lr: 1e-6}}
data:
  folder: runs/fashion-mnist
  train: 4000
  val: 500
trainer:
  max_epochs: 3
  log_every_n_steps: 10
  enable_checkpointing: false
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args: {save_dir: runs/image_finetune, name: "", version: logs}
  callbacks:
    - class_path: lightning_extras.EMA
      init_args: {decay: 0.97}
    - class_path: lightning_extras.AutoResume
      init_args: {dirpath: runs/image_finetune, every: 1min}
