name: adamw
lr: 3e-3
betas: [0.9, 0.95]
no_decay: true
scheduler: {name: cosine, warmup: 5%}
