"""`backbone_weights`: a file fills the whole backbone, or is refused. timm would skip what does not fit."""

import sys
from collections import Counter
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from raybat.errors import RaybatError, brief

_CLASSIFIERS = ("head.", "fc.", "classifier.", "AuxLogits.")


def load_whole(backbone: nn.Module, file: str) -> None:
    """The file's keys may have a prefix, as `backbone.` in a raybat model. A classifier in it is left behind."""
    try:
        if not file.endswith(".safetensors"):
            raise ValueError("only .safetensors files are read")
        given = safetensors.torch.load_file(file)
        weights = _without_prefix(given, backbone)
        # By this name timm's modules convert other libraries' keys, and fit a position embedding to the image size.
        convert = getattr(sys.modules.get(type(backbone).__module__), "checkpoint_filter_fn", None)
        if (misfit := _misfit(weights, backbone)) and convert:
            weights = convert(weights, backbone)
            misfit = _misfit(weights, backbone)
        if misfit:
            raise ValueError(f"it does not fit the backbone: {misfit}")
    except Exception as error:  # timm's converters raise anything at keys that they do not know
        raise RaybatError(f"Setting backbone_weights={brief(file, 200)}: {brief(error, 300)}.") from None
    backbone.load_state_dict(weights, strict=False)


def _without_prefix(given: dict[str, Tensor], backbone: nn.Module) -> dict[str, Tensor]:
    wanted = backbone.state_dict().keys()
    found = Counter(key[:at] for key in given for at in range(len(key)) if key[at:] in wanted)
    if len(whole := sorted(prefix for prefix, count in found.items() if count == len(wanted))) > 1:
        raise ValueError(f"it holds several networks, under '{whole[0]}' and '{whole[1]}'")
    prefix, count = found.most_common(1)[0] if found else ("", 0)
    prefix = prefix if 2 * count > len(wanted) else ""  # a few names, such as norm.weight, match by chance
    return {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}


def _misfit(weights: dict[str, Tensor], backbone: Any) -> str:
    wanted = backbone.state_dict()
    if missing := [key for key in wanted if key not in weights and not key.endswith("num_batches_tracked")]:
        return f"{len(missing)} of {len(wanted)} tensors are missing, such as {missing[0]}"
    named = getattr(backbone, "pretrained_cfg", {}).get("classifier") or ()
    classifiers = (*_CLASSIFIERS, *([named] if isinstance(named, str) else named))
    for key, value in weights.items():
        if key not in wanted and not key.startswith(classifiers):
            return f"the backbone has no {key}"
        if key in wanted and value.shape != wanted[key].shape:
            return f"{key} has the shape {list(value.shape)}, and must have {list(wanted[key].shape)}"
    return ""
