"""The defaults and limits of the commands' options, and the presets."""

from typing import Any

MAX_KERNEL_SIZE = 31
MAX_IMAGE_SIZE = 1024

# Preparing data.
CROP_SIZE = 256
TRAIN_FRAMES = 10
TEST_FRAMES = 32
RATIOS = (60.0, 20.0, 20.0)
FILE_SECONDS = 120.0
# The degraded copy of the validation split.
DEGRADED_SCALE = 0.5
DEGRADED_QUALITY = 50
# The objective is a mean of these AUCs. The first two are of the stored fakes, and the others of made-up ones.
OBJECTIVE_PARTS = ("clean", "degraded", "swap", "warp", "mouth", "self_blend")
WHOLE_SPLIT = "whole_split"  # another objective: the first two, on every crop, degraded at the stored size
# Searching and comparing.
TRIALS = 24
DEMO_TRIALS = 8
TOP_K = 3
COMPARED_METHODS = "plain,vat,two_gen_bat,ct1,ct2"
ROBUSTNESS = "quick"
SEEDS = 3
PRUNE_FACTOR = 3
BOOTSTRAP_DRAWS = 1000

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "generator": "cyclegan",
        "blur_init": 1,
        "vat_steps": 1,
        "epochs": 100,
        "lr": 5e-4,
        "pair_weight": 0,
        "self_blend": 0,
        "augmentation": "mild",
        "optimiser": "radam",
        "lr_schedule": "step",
        "lr_step_epochs": 5,
        "generator_swap": 0,
        "average_epochs": 0,
        "train_on": "Face2Face",
        "compression": "c23",
        "eval_frames": 3,
        "objective": "clean,degraded",
    },
    # GenD's published values.
    "foundation": {
        "backbone": "vit_large_patch14_clip_quickgelu_224.openai",
        "image_size": 224,
        "train_layers": "norm",
        "unit_features": True,
        "alignment_weight": 0.1,
        "uniformity_weight": 0.5,
        "pair_weight": 0,
        "self_blend": 0,
        "optimiser": "adamw",
        "lr": 3e-4,
        "lr_schedule": "cosine",
        "weight_decay": 0,
    },
    # Small enough for two CPU cores, and needs no download. It learns drawn faces from scratch, in seconds.
    "demo": {
        "backbone": "test_efficientnet",
        "pretrained": False,
        "image_size": 48,
        "batch_size": 16,
        "epochs": 4,
        "pair_weight": 0,
        "self_blend": 0,
        "augmentation": "mild",
        "optimiser": "radam",
        "lr": 1e-2,
        "lr_schedule": "step",
        "train_on": "Blend",
        "objective": "clean",  # drawn faces have too little detail to make fakes from
    },
}
