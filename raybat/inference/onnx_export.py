"""Write a model as one ONNX file, and check it against torch before handing it over."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from raybat.errors import RaybatError
from raybat.models.detector import margin
from raybat.models.saved import Model, load_model
from raybat.plugins import using_plugins
from raybat.scoped import silenced
from raybat.storage import Location, PathLike

TOLERANCE = 1e-4


class _Probability(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.detector, (self.slope, self.shift) = model.detector, model.config.calibration

    def forward(self, images: Tensor) -> Tensor:
        return torch.sigmoid(self.slope * margin(self.detector(images)) + self.shift)


def export(model: PathLike, out: PathLike, *, plugins: Sequence[PathLike] = ()) -> str:
    """Write a model as an ONNX file, and return the file's address.

    The graph maps `images`, float32 RGB in [0, 1] as [batch, 3, S, S], to the calibrated `probability`, [batch].

    Args:
        model: a run, a trial or a model's folder.
        out: the file to write, which ends in `.onnx`.
        plugins: Python files to load first. A model needs the one that gave its backbone.
    """
    target = Location.of(out)
    if not target.name.lower().endswith(".onnx"):
        raise RaybatError(f"--out {target}: the file's name must end in .onnx.")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  torch's exporter needs it
    except ImportError:
        raise RaybatError("Exporting needs the onnx extra: pip install '.[onnx]'") from None
    with using_plugins(plugins):
        loaded = load_model(model)
    network, size = _Probability(loaded).eval(), loaded.config.image_size
    images = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    with silenced("torch.onnx"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            (images[:2],),
            input_names=["images"],
            output_names=["probability"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for key in ("backbone", "image_size", "crop_size", "threshold"):
        graph.metadata_props.add(key=key, value=str(getattr(loaded.config, key)))
    for node in graph.graph.node:  # stack traces, with this machine's paths
        del node.metadata_props[:]
    content = graph.SerializeToString()
    onnxruntime.disable_telemetry_events()
    runtime = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    gap = np.abs(runtime.run(None, {"images": images.numpy()})[0] - network(images).numpy()).max()
    if not gap <= TOLERANCE:
        raise RaybatError(f"The ONNX graph of {loaded.config.backbone} differs from torch by {gap:.2g}; not written.")
    target.write_bytes(content)
    return target.uri
