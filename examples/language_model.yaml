# python examples/language_model.py fit --config examples/language_model.yaml
seed_everything: 0
model:
  pretrained: &pretrained distilbert/distilgpt2
  lora: {r: 8, lora_alpha: 16, target_modules: [c_attn], fan_in_fan_out: true}
  optimizer:
    name: adamw
    lr: 2e-3
    weight_decay: 0.01
    scheduler: {name: linear}
  loss: {name: cross_entropy, options: {shift: 1, class_dim: -1}}
  metrics: [perplexity, accuracy]
data:
  tokenizer: *pretrained
  batch_size: 4
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  enable_checkpointing: false  # AutoResume saves instead
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args: {save_dir: runs, name: language_model, version: logs, default_hp_metric: false}
  callbacks:
    - class_path: lightning_extras.Batching  # the same updates on one, two or four devices, whatever their memory
      init_args: {samples_per_update: 16, micro_batch: auto}
    - class_path: lightning_extras.HealthMonitor
      init_args: {on_spike: skip}
    - class_path: lightning_extras.AutoResume
      init_args: {dirpath: runs/language_model, every: 20 steps, save_frozen: false}
