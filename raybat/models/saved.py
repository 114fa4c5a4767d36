"""A trained detector as a folder that stands alone: `model.safetensors`, `config.json` and `seen.npz`."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from raybat.config import MAX_IMAGE_SIZE, Settings, explain
from raybat.device import CPU, copy_to_host, disable_tf32, fork_rng
from raybat.errors import RaybatError, brief, check_format
from raybat.models.backbones import Architecture, build_backbone, plugins_behind, registered
from raybat.models.detector import HOW_TO_REPRODUCE, Detector, build_detector
from raybat.models.lora import merged_state
from raybat.plugins import loaded_plugins
from raybat.storage import Location, PathLike

FORMAT = 2
WEIGHTS, CONFIG, SEEN = "model.safetensors", "config.json", "seen.npz"
PROBE_TOLERANCE = 1e-3  # devices round differently


class Exposure(BaseModel):
    """What a model saw before it was evaluated. Stores are named by their ids."""

    trained_store: str
    trained_manipulations: list[str]
    selected: dict[str, list[str]]  # store id to the manipulations whose validation split counted
    fingerprint: str = ""  # of the training store's contents
    trained_descriptors: int = 0  # in SEEN they come before those of validation
    seen_sha256: str = ""  # of the file that holds its identities and footage
    others: list["Exposure"] = []  # one for each further training set, and those of the model that it started from
    # Format 1 has these in place of that file.
    people: list[str] = []
    digests: list[str] = []  # of each video's first crop


Side = Annotated[int, Field(ge=32, le=MAX_IMAGE_SIZE)]
Positive = Annotated[float, Field(gt=0)]


class ModelConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    format: int = FORMAT
    backbone: str
    architecture: Architecture | None = None  # of a backbone from the hub, whose name does not say it
    plugins: dict[str, str] = {}  # those that give the backbone: each file's name, and its sha256
    probe_logits: tuple[float, float] | None = None  # of a fixed image, to check a plugin's backbone by
    image_size: Side
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]
    unit_features: bool = False
    crop_size: Side
    calibration: tuple[Positive, float]  # the probability of fake is sigmoid(calibration[0] · z + calibration[1])
    threshold: float = Field(ge=0, le=1)  # on that probability
    weights_sha256: str = ""
    trial_id: str
    epoch: int
    validation: dict[str, float]
    settings: dict[str, Any]
    provenance: dict[str, Any]
    exposure: Exposure

    @field_validator("settings")
    @classmethod
    def _with_method_and_seed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if not (isinstance(settings.get("method"), str) and isinstance(settings.get("seed"), int)):
            raise ValueError("must hold the method and the seed")
        return settings


@dataclass
class Model:
    detector: Detector
    config: ModelConfig

    def probability(self, margins: np.ndarray) -> np.ndarray:
        return calibrated(margins, self.config.calibration)


def calibrated(margins: np.ndarray, calibration: tuple[float, float]) -> np.ndarray:
    """The one place where margins become probabilities. In float64, so that confident scores do not tie at 1."""
    if not np.isfinite(margins).all():
        raise RaybatError(f"The model's output is not a number. Its weights or its {CONFIG} are damaged.")
    return np.exp(-np.logaddexp(0, -(calibration[0] * margins.astype(np.float64) + calibration[1])))


def serialize_tensors(tensors: dict[str, torch.Tensor]) -> bytes:
    return safetensors.torch.save({name: value.detach().cpu().contiguous() for name, value in tensors.items()})


@torch.no_grad()
@disable_tf32()
def _probe(detector: Detector, image_size: int) -> list[float]:
    image = torch.arange(3 * image_size**2).mul(37).remainder(256).div(255).view(1, 3, image_size, image_size)
    return detector(image.to(detector.mean.device))[0].tolist()


class ModelSnapshot(NamedTuple):
    weights: dict[str, torch.Tensor]  # as `copy_to_host` returns them
    config_fields: dict[str, Any]  # the fields of ModelConfig that rebuild the detector


def snapshot_model(detector: Detector, settings: Settings) -> ModelSnapshot:
    """Copy what `save_model` needs from a detector in eval mode, so that training can continue meanwhile."""
    fields: dict[str, Any] = {
        "backbone": settings.backbone,
        "image_size": settings.image_size,
        "mean": detector.mean.flatten().tolist(),
        "std": detector.std.flatten().tolist(),
        "unit_features": detector.unit_features,
    }
    if "/" in settings.backbone:
        fields["architecture"] = detector.architecture
    if plugins := plugins_behind(detector.architecture):
        fields["plugins"] = {plugin.name: plugin.sha256 for plugin in plugins}
        fields["probe_logits"] = _probe(detector, settings.image_size)
    return ModelSnapshot(copy_to_host(merged_state(detector)), fields)


def save_model(directory: Location, weights: dict[str, torch.Tensor], config: ModelConfig, seen: bytes) -> None:
    """Write the three files. The config comes last, with the hashes of the other two."""
    serialized_weights = serialize_tensors(weights)
    content = config.model_dump()
    content["weights_sha256"] = hashlib.sha256(serialized_weights).hexdigest()
    content["exposure"]["seen_sha256"] = hashlib.sha256(seen).hexdigest()
    (directory / WEIGHTS).write_bytes(serialized_weights)
    (directory / SEEN).write_bytes(seen)
    (directory / CONFIG).write_json(content)


def copy_model(source: Location, target: Location) -> None:
    for name in (WEIGHTS, SEEN, CONFIG):  # the last vouches for the others
        if (source / name).exists():  # format 1 has no SEEN
            (target / name).write_bytes((source / name).read_bytes())


def find_model(path: PathLike | Location) -> Location:
    """The model folder that a run, a trial, a model folder or one of its files stands for."""
    given = Location.of(path)
    if not given.exists():
        raise RaybatError(f"{given} does not exist. Give a run or a model folder.")
    if given.is_file():
        folders = [given.parent] if given.name in (WEIGHTS, CONFIG, SEEN) else []
    else:  # a trial saves an epoch only if it is the best so far, so its latest is its best
        epochs = [given / name for name in reversed(given.names()) if name.startswith("epoch-")]
        folders = [given / "best", given, *epochs]
    for folder in folders:
        if (folder / CONFIG).exists():
            return folder
    if (given / "run.json").exists():
        raise RaybatError(f"The run {given} has no best model yet. Repeat its command to finish it.")
    if given.parent.name == "trials":
        raise RaybatError(f"The trial {given} has no model: it has finished no epoch that could be chosen.")
    raise RaybatError(f"{given} is neither a run nor a model folder: it has no {CONFIG}.")


def read_config(folder: Location) -> ModelConfig:
    content = (folder / CONFIG).read_json()
    if not isinstance(content, dict) or "format" not in content:
        raise RaybatError(f"{folder / CONFIG} does not describe a raybat model.")
    check_format(content["format"], FORMAT, folder)
    try:
        return ModelConfig(**content)
    except ValidationError as error:
        raise RaybatError(f"{folder / CONFIG} is damaged: {explain(error)}") from None


def _empty_detector(folder: Location, config: ModelConfig) -> Detector:
    """Built from timm's registry alone: nothing in a model's folder is run, and nothing is downloaded."""
    name = config.architecture.name if config.architecture else config.backbone
    try:
        if not (known := registered(name)):
            options = " ".join(f"--plugin {brief(plugin)}" for plugin in config.plugins)
            remedy = f"Add {options}." if options else "timm has no such model."
            raise RaybatError(f"it needs the backbone {brief(name)}. {remedy}")
        architecture = config.architecture or known
        backbone = build_backbone(architecture, config.image_size)
        return build_detector(backbone, architecture, config.image_size, config.mean, config.std, config.unit_features)
    except Exception as error:  # timm raises anything at arguments that it does not know
        raise RaybatError(f"Cannot build the model of {folder / CONFIG}: {brief(error, 400)}") from None


def _check_plugins(detector: Detector, config: ModelConfig) -> None:
    """A plugin's backbone must compute what it did when it was saved, whether or not the file has been edited."""
    if not config.probe_logits:
        return
    if np.allclose(_probe(detector, config.image_size), config.probe_logits, PROBE_TOLERANCE, PROBE_TOLERANCE):
        return
    if set(config.plugins.values()) <= {plugin.sha256 for plugin in loaded_plugins()}:
        raise RaybatError(f"The backbone {config.backbone} scores differently than in training. {HOW_TO_REPRODUCE}")
    names = ", ".join(f"{brief(name)} (sha256 {brief(sha256[:12])})" for name, sha256 in config.plugins.items())
    raise RaybatError(f"The backbone {config.backbone} has changed since it was trained. It needs {names}.")


def read_weights(folder: Location, config: ModelConfig) -> bytes:
    if not (folder / WEIGHTS).exists():
        raise RaybatError(f"{folder / WEIGHTS} is missing.")
    weights = (folder / WEIGHTS).read_bytes()
    if hashlib.sha256(weights).hexdigest() != config.weights_sha256:
        raise RaybatError(f"{folder / WEIGHTS} is damaged, or is not the file that {CONFIG} was written for.")
    return weights


def load_model(path: PathLike | Location, device: torch.device | None = None) -> Model:
    """A model ready to score. It never downloads, and never scores with weights that did not load."""
    folder = find_model(path)
    config = read_config(folder)
    weights = read_weights(folder, config)
    with fork_rng():
        detector = _empty_detector(folder, config)
    try:
        detector.load_state_dict(safetensors.torch.load(weights))
    except RuntimeError, safetensors.SafetensorError:
        raise RaybatError(f"{folder / WEIGHTS} does not fit the backbone {config.backbone} in {CONFIG}.") from None
    detector.place(device or CPU).eval().requires_grad_(False)
    _check_plugins(detector, config)
    return Model(detector, config)
