method: bat
epsilon: {low: 0.1, high: 2, log: true}  # RMS of the step on 1/sigma
kernel_size: {low: 3, high: 15, step: 2}
blur_init: {low: 0.3, high: 2, log: true}  # pixels; below 0.3 the blur and its gradient all but vanish
