"""Settings that, with the methods, cover every sequence of operations that a step can have."""

from raybat.config import METHODS

FOUNDATION = {"backbone": "test_vit", "unit_features": True, "alignment_weight": 0.1, "uniformity_weight": 0.5}
STEP_CASES = [
    *({"method": method, "pgd_steps": 2} for method in METHODS),
    {"generator": "cyclegan", "vat_steps": 1, "generator_swap": 0},
    {"generator": "compact", "generator_swap": 0.3, "pair_weight": 1},
    FOUNDATION | {"method": "vat", "train_layers": "norm"},
    FOUNDATION | {"method": "ct1", "train_layers": "lora"},
]


def format_case(case):
    return "-".join(map(str, case.values()))
