"""Per-pixel Gaussian blur: the operator, its definition in plain torch, and a kernel each for CPU and CUDA."""
