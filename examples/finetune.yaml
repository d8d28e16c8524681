# python examples/finetune.py fit --config examples/finetune.yaml
seed_everything: 0
model:
  pretrained: &pretrained sentence-transformers/all-MiniLM-L6-v2
  optimizer:
    name: adamw
    lr: 1e-4
    weight_decay: 0.01
    no_decay: true
    groups:
      embeddings: {params: ["*.embeddings.*"], lr: 2e-5}
      head: {params: ["*.classifier.*"], lr: 2e-3}
    scheduler: {name: linear, warmup: 10%}
data:
  tokenizer: *pretrained
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  default_root_dir: runs/finetune
  callbacks:
    - class_path: lightning.pytorch.callbacks.LearningRateMonitor
