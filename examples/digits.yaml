# python examples/digits.py fit --config examples/digits.yaml
# The same command resumes a killed run. Delete runs/digits to start afresh.
seed_everything: 0
model:
  optimizer:
    hidden:
      name: muon
      lr: 2e-2
      params: [net.0.weight]
      scheduler: {name: cosine, warmup: 5%}
    rest:
      name: adamw
      lr: 1e-3
      no_decay: true
      scheduler: {name: step, interval: epoch, options: {step_size: 10, gamma: 0.5}}
  loss: {name: cross_entropy, options: {label_smoothing: 0.1}}
  metrics: [accuracy]
  init: he_normal
trainer:
  max_epochs: 30
  log_every_n_steps: 10
  enable_checkpointing: false  # AutoResume saves instead
  default_root_dir: runs/digits
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args: {save_dir: runs, name: digits, version: logs, default_hp_metric: false}
  callbacks:
    - class_path: lightning.pytorch.callbacks.LearningRateMonitor
    - class_path: lightning_extras.Histograms
    - class_path: lightning_extras.HealthMonitor
    - class_path: lightning_extras.RunLog
    - class_path: lightning_extras.AutoResume
      init_args: {dirpath: runs/digits, every: 1 epoch}
