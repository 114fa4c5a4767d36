method: random_blur
kernel_size: {low: 3, high: 15, step: 2}
blur_init: {low: 0.3, high: 2, log: true}  # pixels; below 0.3 the blur and its gradient all but vanish
blur_range: {low: 1.5, high: 6, log: true}
