"""The conditions under which crops are scored, named `clean` or `kind:strength`."""

from raybat.errors import unknown

CLEAN, DEGRADED = "clean", "degraded"
DEGRADED_AS_STORED = "degraded_as_stored"  # before the resize to the model's input, and not after it

# Each kind's unit, and its strengths from mild to harsh.
KINDS: dict[str, tuple[str, tuple[float, ...]]] = {
    "jpeg": ("JPEG quality", (90, 70, 50, 30)),
    "h264": ("H.264 CRF", (23, 32, 40)),
    "downscale": ("downscaled by", (2, 3, 4)),
    "blur": ("blur sigma, px", (1, 2, 3)),
    "noise": ("noise std, of 255", (4, 8, 16)),
    "fgsm": ("FGSM epsilon, of 255", (0.25, 0.5, 1)),
    "pgd": ("PGD epsilon, of 255", (0.25, 0.5, 1)),
    "blur_attack": ("blur attack's most sigma, px", (0.5, 1, 2)),
}
SETS = {
    "none": [],
    "quick": ["jpeg:50", "h264:32", "downscale:3", "blur:2", "noise:8", "fgsm:0.25"],
    "full": [f"{kind}:{strength:g}" for kind, (_, strengths) in KINDS.items() for strength in strengths],
}


def conditions_of(robustness: str) -> list[str]:
    """The conditions of a set, or of comma-separated kinds at all their strengths. `clean` comes first."""
    conditions = [CLEAN]
    for name in robustness.lower().replace(" ", "").split(","):
        if name not in SETS and name not in KINDS:
            raise unknown("--robustness", name, [*SETS, *KINDS])
        conditions += SETS.get(name, [c for c in SETS["full"] if parse_condition(c)[0] == name])
    return list(dict.fromkeys(conditions))


def parse_condition(condition: str) -> tuple[str, float]:
    kind, _, strength = condition.partition(":")
    return kind, float(strength or 0)
