method: plain
lr: {low: 1e-4, high: 2e-3, log: true}
weight_decay: {low: 1e-4, high: 1e-1, log: true}
