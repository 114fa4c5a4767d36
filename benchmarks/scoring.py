"""Scoring with three models, against a DataLoader loop for each: python -m benchmarks.scoring"""

import tempfile
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from benchmarks import textbook
from benchmarks.fixtures import drawn_store
from benchmarks.timing import DEVICE, in_turn, show
from raybat import Settings
from raybat.data.loading.loader import create_loader
from raybat.data.store import Crops
from raybat.device import claim_device
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.models.detector import new_detector


class Files(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.rglob("*.jpg"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return to_tensor(Image.open(self.files[index]))


def main() -> None:
    claim_device(torch.get_num_threads())
    settings, count = Settings(pretrained=False), 2560 if DEVICE.type == "cuda" else 160
    with tempfile.TemporaryDirectory() as folder:
        store = drawn_store(Path(folder), count)
        scorers = [Scorer(new_detector(settings).place(DEVICE).eval(), 256) for _ in range(3)]
        plain = [textbook.detector(settings).to(DEVICE).eval() for _ in range(3)]
        workers = min(4, torch.get_num_threads()) if DEVICE.type == "cuda" else 0
        loader = create_loader(Files(Path(folder)), workers, batch_size=32, pin_memory=bool(workers))

        @torch.inference_mode()
        def loops() -> None:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
                for network in plain:
                    torch.cat([network(batch.to(DEVICE)).softmax(1) for batch in loader]).cpu()

        calls = {
            "raybat": lambda: score_crops(scorers, Crops(store, store.manifest), ["clean"]),
            "a loop for each": loops,
        }
        show(f"3 × EfficientNet-B0 on {count} crops of 256 px", in_turn(calls, rounds=3, warm_ups=1))


if __name__ == "__main__":
    main()
