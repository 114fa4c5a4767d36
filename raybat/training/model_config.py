"""Builds a trained model's `config.json`: its calibration, its provenance, and the data that it has seen."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import numpy as np
import torch

from raybat.evaluation.objective import Margins, best_threshold, fit_calibration
from raybat.models.saved import ModelConfig, ModelSnapshot, calibrated
from raybat.plugins import loaded_plugins
from raybat.training.distributed import DistributedContext
from raybat.training.history import EpochResult
from raybat.training.job import TrainingJob
from raybat.training.worker_cache import TrialData

RECORDED_PACKAGES = ("raybat", "torch", "timm", "numpy", "opencv-python-headless", "albumentations")


@cache
def _read_versions() -> dict[str, str]:
    return {name: version(name) for name in RECORDED_PACKAGES}


def build_model_config(
    job: TrainingJob,
    data: TrialData,
    context: DistributedContext,
    snapshot: ModelSnapshot,
    epoch: EpochResult,
    margins: Sequence[Margins],
) -> ModelConfig:
    """The calibration and the threshold are fitted on the clean stored crops of the validation sets."""
    clean_margins = np.concatenate([set_margins.clean for set_margins in margins])
    labels = np.concatenate([validation_set.stored.labels for validation_set in data.validator.sets])
    calibration = fit_calibration(clean_margins, labels)
    device_name = torch.cuda.get_device_name(context.device) if context.device.type == "cuda" else "CPU"
    return ModelConfig(
        **snapshot.config_fields,
        crop_size=job.stores[0].info.options["--crop-size"],
        calibration=calibration,
        threshold=best_threshold(calibrated(clean_margins, calibration), labels),
        trial_id=job.directory.name,
        epoch=epoch.epoch,
        validation={name: value for name, value in epoch if name == "objective" or name.startswith("val/")},
        settings=job.settings.model_dump(mode="json"),
        provenance={
            **job.provenance,
            "data": " + ".join(store.name for store in job.stores),
            "fingerprint": "+".join(store.info.fingerprint for store in job.stores),
            "training_crops": data.selection.training_crops,
            "hardware": f"{context.world_size} × {device_name}",
            "plugins": {plugin.name: plugin.sha256 for plugin in loaded_plugins()},
            "versions": _read_versions(),
        },
        exposure=data.seen.exposure,
    )
