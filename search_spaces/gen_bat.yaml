method: gen_bat
kernel_size: {low: 3, high: 15, step: 2}
generator_lr: {low: 1e-4, high: 1e-2, log: true}
blur_init: {low: 0.3, high: 2, log: true}  # pixels; below 0.3 the blur and its gradient all but vanish
