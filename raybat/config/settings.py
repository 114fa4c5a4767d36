"""The settings of one training, and which of them each method reads."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from raybat.config.defaults import CROP_SIZE, MAX_IMAGE_SIZE, OBJECTIVE_PARTS, PRESETS, WHOLE_SPLIT
from raybat.config.registry import METHODS, declared_settings
from raybat.config.values import AutoOrBool, Number, Whole, any_case, explain, split_names
from raybat.errors import RaybatError, brief, unknown

log = logging.getLogger(__name__)

# These change how fast a run goes and not what it learns, so they may change when it resumes.
RUNTIME_KEYS = {"loader_workers", "checkpoint_seconds", "compile", "cuda_graph"}
# Trials are comparable only where these agree, so they cannot be searched or set for one method alone.
SHARED_KEYS = {"method", "epochs", "seed", "eval_frames", "train_on", "compression", "precision"} | RUNTIME_KEYS
SHARED_KEYS |= {"data_weights", "init_from", "objective"}
MAX_EPOCHS = 9999


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else split_names(value)


class Settings(BaseModel):
    """Everything that decides how one detector is trained. Give it any keys of docs/settings.md as keywords.

    The fields below hold for every method. Beside them it holds each setting that an adversary or a loss term
    declares, such as `epsilon`.
    """

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    method: str = Field(default="ct2", description="The training method.")
    backbone: str = Field(
        default="efficientnet_b0",
        max_length=200,
        description="A timm model's name, `hf_hub:OWNER/NAME`, or a plugin's backbone.",
    )
    pretrained: bool = Field(default=True, description="Start from the backbone's published weights.")
    backbone_weights: str = Field(default="", description="A safetensors file to use in place of the hub's weights.")
    init_from: str = Field(default="", description="A run or a model, whose weights this training starts from.")
    train_layers: Literal["all", "norm", "lora"] = Field(
        default="all",
        description="What trains beside the head: everything, the norm layers, or a low-rank change of linear layers.",
    )
    lora_rank: Whole = Field(default=4, ge=1, le=256, description="The rank of that change, with `train_layers=lora`.")
    unit_features: bool = Field(default=False, description="Scale the features to unit length before the head.")
    image_size: Whole = Field(
        default=CROP_SIZE, ge=32, le=MAX_IMAGE_SIZE, description="Side of the detector's input, in pixels."
    )
    batch_size: Whole = Field(
        default=32, ge=2, le=2**16, description="Crops in a step, over all workers. Half are fake."
    )
    epochs: Whole = Field(
        default=15, ge=1, le=MAX_EPOCHS, description="An epoch is as many crops as the training split."
    )
    seed: Whole = Field(default=0, ge=0, lt=2**31, description="Seeds weights, order, augmentation and the search.")
    optimiser: Literal["adamw", "radam"] = Field(default="adamw", description="The optimiser of both players.")
    lr: Number = Field(default=7e-4, gt=0, description="The detector's highest learning rate.")
    lr_schedule: Literal["auto", "cosine", "step"] = Field(
        default="auto", description="For both rates. `auto` is `cosine`, unless `lr_step_epochs` is set."
    )
    lr_step_epochs: Whole = Field(
        default=0,
        ge=0,
        le=MAX_EPOCHS,
        description="Epochs between the tenfold cuts of the `step` schedule. 0 is `epochs` / 3, and at least 5.",
    )
    weight_decay: Number = Field(default=2e-3, ge=0, description="The detector's decoupled weight decay.")
    average_epochs: Number = Field(
        default=0.5,
        ge=0,
        description="Validate and keep a moving average of the weights over about this many epochs. 0 turns it off.",
    )
    warmup_epochs: Whole = Field(
        default=0, ge=0, le=MAX_EPOCHS, description="Epochs on clean crops before the adversaries join."
    )
    self_blend: Number = Field(
        default=0.7, ge=0, le=1, description="Share of each batch's fakes that are made from its reals."
    )
    augment: bool = Field(default=True, description="Change each training crop at random.")
    augmentation: Literal["strong", "mild"] = Field(
        default="strong", description="How: `strong` moves and recolours nearly every crop. `mild` is the paper's."
    )
    train_on: Annotated[tuple[str, ...], BeforeValidator(split_names)] = Field(
        default=(), description="Manipulations to train on, comma-separated. Empty means all."
    )
    data_weights: Annotated[tuple[Annotated[Number, Field(gt=0)], ...], BeforeValidator(_as_list)] = Field(
        default=(), description="Each `--data`'s share of the draws, comma-separated. Empty goes by their sizes."
    )
    compression: str = Field(
        default="", max_length=200, description="Compression to train on. Needed where a store has several."
    )
    objective: Annotated[tuple[str, ...], BeforeValidator(split_names)] = Field(
        default=("clean", "degraded", "swap", "warp", "mouth"),
        description="The validation AUCs whose mean ranks epochs and trials, comma-separated.",
    )
    eval_frames: Whole = Field(
        default=0, ge=0, le=10**6, description="Score this many evenly spaced frames of each test video. 0 means all."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        default="auto", description="`auto` is fp32 on a CPU, bf16 on a GPU that has it, and fp16 on other GPUs."
    )
    compile: AutoOrBool = Field(
        default="auto", description="Run the detector through `torch.compile`: auto, true or false."
    )
    cuda_graph: AutoOrBool = Field(default="auto", description="Replay the step as a CUDA graph: auto, true or false.")
    loader_workers: Whole = Field(
        default=-1,
        ge=-1,
        le=256,
        description="Loader processes for each worker. -1 is none on a CPU, and cores - 1 on a GPU.",
    )
    checkpoint_seconds: Number = Field(default=300.0, gt=0, description="Checkpoint this often inside a long epoch.")

    if TYPE_CHECKING:

        def __init__(self, **values: Any) -> None: ...
        def __getattr__(self, declared: str) -> Any: ...

    @field_validator(
        "method", "train_layers", "optimiser", "lr_schedule", "augmentation", "precision", "compression", mode="before"
    )
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return any_case(value)

    @field_validator("method")
    @classmethod
    def _known_method(cls, method: str) -> str:
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        return method

    @field_validator("objective")
    @classmethod
    def _known_parts(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        parts = {any_case(part) for part in given}
        for part in parts - {*OBJECTIVE_PARTS, WHOLE_SPLIT}:
            raise unknown("part of objective", part, [*OBJECTIVE_PARTS, WHOLE_SPLIT])
        if not parts or (WHOLE_SPLIT in parts and len(parts) > 1):
            raise ValueError(f"give some of {', '.join(OBJECTIVE_PARTS)}, or {WHOLE_SPLIT} alone")
        return tuple(part for part in (*OBJECTIVE_PARTS, WHOLE_SPLIT) if part in parts)

    @field_validator("backbone")
    @classmethod
    def _any_case_but_on_the_hub(cls, name: str) -> str:
        return name.strip() if "/" in name else any_case(name)

    @field_validator("init_from", mode="before")
    @classmethod
    def _address(cls, path: Any) -> Any:
        is_local = isinstance(path, os.PathLike) or (isinstance(path, str) and path and "://" not in path)
        return os.path.abspath(os.path.expanduser(path)) if is_local else path

    @field_validator("backbone_weights")
    @classmethod
    def _absolute(cls, path: str) -> str:
        return path and os.path.abspath(os.path.expanduser(path))  # Ray's workers run in other folders

    @field_validator("batch_size")
    @classmethod
    def _even(cls, size: int) -> int:
        if size % 2:
            raise ValueError("must be even, since half of a batch is real and half is fake")
        return size

    @model_validator(mode="after")
    def _warmup_ends(self) -> Self:
        if self.warmup_epochs >= self.epochs:
            raise ValueError(f"warmup_epochs={self.warmup_epochs} leaves none of the {self.epochs} epochs after it")
        return self

    @property
    def schedule(self) -> str:
        automatic = "step" if self.lr_step_epochs else "cosine"
        return automatic if self.lr_schedule == "auto" else self.lr_schedule

    @property
    def epochs_of_warmup(self) -> int:
        """The epochs before the adversaries join. A method that has none does not warm up."""
        return self.warmup_epochs if "warmup_epochs" in keys_read(self.method) else 0

    @model_validator(mode="after")
    def _with_declared_settings(self) -> Self:
        values = self.model_extra
        assert values is not None
        for key in values:
            check_key(key)
        declared = declared_settings() | declared_settings(self.method)  # the method's own `epsilon` counts
        for key, setting in declared.items():
            values[key] = setting.parse(values.pop(key, setting.default))
        return self


def all_keys() -> list[str]:
    return [*Settings.model_fields, *declared_settings()]


def check_key(key: str) -> None:
    if key not in all_keys():
        raise unknown("setting", key, all_keys())


def type_of(key: str) -> Any:
    """None for the key of a plugin that is not loaded."""
    if key in Settings.model_fields:
        return Settings.model_fields[key].annotation
    setting = declared_settings().get(key)
    return type(setting.default) if setting else None


def epsilon_reader(method: str) -> str | None:
    """The adversary of this method that gives `epsilon` its unit, if any does."""
    readers = (one for one in METHODS[method].adversaries if any(s.name == "epsilon" for s in one.all_settings))
    return next((reader.name for reader in readers), None)


def keys_read(method: str) -> set[str]:
    """The settings that have an effect on this method. Without its plugin, only the common ones are known."""
    if method not in METHODS:
        return set(Settings.model_fields)
    keys = {*Settings.model_fields, *declared_settings(method)}
    return keys if METHODS[method].adversaries else keys - {"warmup_epochs"}


def make_settings(values: Mapping[str, Any], method: str | None = None) -> Settings:
    """Validate flat settings. `ct2.epsilon` counts for `ct2` alone; `method` overrides the one in `values`."""
    values = dict(values)
    preset = any_case(brief(values.pop("preset", "")))
    if preset and preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    method = any_case(brief(method or values.get("method", Settings.model_fields["method"].default)))
    flat, own = {}, {}
    for dotted, value in values.items():
        owner, _, key = dotted.rpartition(".")
        check_key(key)
        if not owner:
            flat[key] = value
        elif owner not in METHODS:
            raise unknown("method", owner, METHODS)
        elif key in SHARED_KEYS:
            raise RaybatError(f"Setting {dotted}: {key} must be the same for every method. Set it as {key}=...")
        elif owner == method:
            own[key] = value
    try:
        return Settings(**{**PRESETS.get(preset, {}), **flat, **own, "method": method})
    except ValidationError as error:
        raise RaybatError(f"Setting {explain(error)}") from None


def note_unread(values: Iterable[str], methods: Sequence[str]) -> None:
    """Say which given settings have no effect. One settings file may serve several methods, so it is no error."""
    read = set().union(*map(keys_read, methods))
    for key in values:
        if key in all_keys() and key not in read:
            log.warning("%s has no effect on %s.", key, ", ".join(methods))
