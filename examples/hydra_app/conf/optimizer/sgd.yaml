# Hydra's own spelling works too.
_target_: torch.optim.SGD
_partial_: true
lr: 0.1
momentum: 0.9
nesterov: true
scheduler:
  _target_: torch.optim.lr_scheduler.MultiStepLR
  milestones: [10, 15]
  interval: epoch
