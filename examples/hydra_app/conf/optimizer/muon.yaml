hidden: {name: muon, lr: 2e-2, params: [net.0.weight], scheduler: cosine}
rest: {name: adamw, lr: 1e-3, no_decay: true, scheduler: cosine}
