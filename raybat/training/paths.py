"""Names of the files that training writes."""

from raybat.storage import Location

# In a trial's directory.
CHECKPOINT_FILE = "checkpoint.safetensors"
HISTORY_FILE = "epochs.json"
HEARTBEAT_FILE = "progress.json"
BLUR_PREVIEW_FILE = "preview.png"
BLEND_PREVIEW_FILE = "self_blends.png"
EAGER_FILE = "eager.txt"  # holds the error that a faster execution mode failed with; the trial then stays eager
MODEL_PREFIX = "epoch-"

# In a run's directory.
WARMUP_DIRECTORY = "warmups"
STOP_FILE = ".stop"
RAY_DIRECTORY = ".ray"  # Tune and Train write their own state here, and raybat never reads it


def get_model_directory(trial_directory: Location, epoch: int) -> Location:
    return trial_directory / f"{MODEL_PREFIX}{epoch:04d}"
