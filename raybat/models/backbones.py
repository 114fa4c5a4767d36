"""A backbone by name: one of timm's, one on the Hugging Face hub, or one that a plugin registered with timm."""

import copy
import inspect
import re
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import timm
from huggingface_hub import try_to_load_from_cache
from pydantic import BaseModel, field_validator
from torch import nn

from raybat.errors import RaybatError, brief
from raybat.plugins import Plugin, loaded_plugins


class Architecture(BaseModel):
    """What timm needs to build a backbone with no network."""

    name: str  # in timm's registry
    arguments: dict[str, Any] = {}
    fixed_size: bool = False  # it is built for one image size

    @field_validator("arguments")
    @classmethod
    def _only_the_networks(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if loading := arguments.keys() & inspect.signature(timm.create_model).parameters.keys():
            raise ValueError(f"{min(loading)} is no part of an architecture")  # it could read files, or download
        return arguments


def registered(name: str) -> Architecture | None:
    """The architecture of this name in timm's registry. A setting is in lower case, and a plugin's name may not be."""
    if not timm.is_model(name):
        name = next((known for known in timm.list_models() if known.lower() == name), "")
    if not name:
        return None
    published = timm.models.get_pretrained_cfg(name)
    return Architecture(name=name, fixed_size=bool(published and published.fixed_input_size))


def _find(name: str) -> tuple[Architecture, dict[str, Any]]:
    """The architecture, and timm's record of its published weights. Only a name that timm lacks asks the hub."""
    repository = re.sub(r"^hf[-_]hub:", "", name, flags=re.IGNORECASE)
    in_registry = repository.startswith("timm/") and timm.is_model_pretrained(repository.removeprefix("timm/"))
    if architecture := registered(repository.removeprefix("timm/") if in_registry else name):
        published = timm.models.get_pretrained_cfg(architecture.name)
        return architecture, published.to_dict() if published else {}
    if repository == name and not name.startswith("timm/"):
        close = get_close_matches(name.lower(), timm.list_models(), cutoff=0.7)
        hint = f"Similar names: {', '.join(close)}." if close else "A model of your own needs --plugin FILE.py."
        hint = f"For a model on the hub, write hf_hub:{brief(name)}." if "/" in name else hint
        raise RaybatError(f"Setting backbone={brief(name)}: timm has no such model. {hint}")
    published, known_as, arguments = timm.models.load_model_config_from_hf(repository)
    del published["source"]  # with it, timm asks the hub even for weights that are on this machine
    arguments.pop("num_classes", None)
    return Architecture(
        name=known_as, arguments=arguments, fixed_size=published.get("fixed_input_size", False)
    ), published


def build_backbone(architecture: Architecture, image_size: int, **loading: Any) -> nn.Module:
    """The network without its classifier. `loading` holds timm's options for published weights."""
    size = {"img_size": image_size} if architecture.fixed_size else {}
    return timm.create_model(architecture.name, **loading, **(architecture.arguments | size | {"num_classes": 0}))


@lru_cache(maxsize=1)  # a reused actor reads the published weights once, however many trials it runs
def _pretrained(name: str, image_size: int) -> nn.Module:
    architecture, published = _find(name)
    if repository := published.get("hf_hub_id"):
        repository, _, revision = repository.partition("@")
        cached = try_to_load_from_cache(repository, "model.safetensors", revision=revision or None)
        published |= {"file": cached, "custom_load": False} if isinstance(cached, str) else {}
    return build_backbone(architecture, image_size, pretrained=True, pretrained_cfg=published)


def new_backbone(name: str, image_size: int, pretrained: bool) -> tuple[nn.Module, Architecture]:
    """A backbone to train. Weights that are already on this machine need no network."""
    try:
        architecture, published = _find(name)
        if pretrained and _home(architecture).startswith("timm."):  # a plugin's weights may depend on the seed
            return copy.deepcopy(_pretrained(name, image_size)), architecture
        return build_backbone(architecture, image_size, pretrained=pretrained, pretrained_cfg=published), architecture
    except RaybatError:
        raise
    except Exception as error:  # timm, the hub's client and a plugin's code share no base class
        offline = " With no access to the hub, set backbone_weights=FILE or pretrained=false."
        remedy = offline if pretrained and not isinstance(error, TypeError) else ""
        cause = brief(error, 300)
        raise RaybatError(f"Cannot load backbone={brief(name)} at image_size={image_size}: {cause}{remedy}") from None


def _home(architecture: Architecture) -> str:
    return timm.models.model_entrypoint(architecture.name).__module__


def plugins_behind(architecture: Architecture) -> list[Plugin]:
    """The plugin that registered it. If a module that some plugin imported did, that may be any of them."""
    module = _home(architecture)
    if module.startswith("timm."):
        return []
    return [plugin for plugin in loaded_plugins() if plugin.module == module] or loaded_plugins()
