"""What a run's record means where it is older than a setting."""

from typing import Any

# For each setting that was added after 0.1.0, the value that trains as 0.1.0 did. A record that lacks the setting
# takes this value and not today's default, so that a run ends as it began. An entry never changes.
FORMAT_1_VALUES: dict[str, Any] = {
    "self_blend": 0.0,
    "data_weights": [],
    "init_from": "",
    "augmentation": "mild",
    "optimiser": "radam",
    "lr_schedule": "step",
    "lora_rank": 4,
    "unit_features": False,
    "alignment_weight": 0.0,
    "uniformity_weight": 0.0,
    "pair_weight": 0.0,
    "objective": ["whole_split"],
}
