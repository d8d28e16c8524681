defaults:
  - optimizer: adamw
  - _self_

seed: 0
batch_size: 32

model:
  width: 256
  optimizer: ${optimizer}
  loss: {_target_: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  metrics: [accuracy]

trainer:
  _target_: lightning.Trainer
  accelerator: auto
  max_epochs: 20
  log_every_n_steps: 10
  enable_checkpointing: false  # AutoResume saves instead
  logger:
    _target_: lightning.pytorch.loggers.TensorBoardLogger
    save_dir: ${hydra:runtime.output_dir}
    name: ""
    version: logs
  callbacks:
    - _target_: lightning_extras.AutoResume
      dirpath: ${hydra:runtime.output_dir}
    - _target_: lightning_extras.Histograms
      params: ["*.weight"]

# Hydra's own folders are named by the time, so a second start would find no checkpoint. These follow the overrides.
hydra:
  run:
    dir: runs/hydra/digits_${hydra.job.override_dirname}
  sweep:
    dir: runs/hydra
    subdir: digits_${hydra.job.override_dirname}
  job:
    config:
      override_dirname:
        exclude_keys: [trainer.accelerator, trainer.max_epochs]  # a longer run goes on from the shorter one
