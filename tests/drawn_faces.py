"""A marker that stands for a face, and a model with YuNet's inputs and outputs that finds it.

The marker is a square whose top third is magenta and whose bottom third is green. The background shows between them.
The centroids of the two colours give its place, size and tilt. Like YuNet, the model misses a marker that is too
small or too large: it finds those of 20 to 224 px in its input.
"""

import cv2
import numpy as np

MAGENTA, GREEN = (255, 0, 255), (0, 255, 0)
# The eyes, the nose and the corners of the mouth, from the marker's centre, in its sides, as x + iy.
LANDMARKS = np.array([-0.158 - 0.038j, 0.157 - 0.040j, 0.000 + 0.141j, -0.129 + 0.325j, 0.132 + 0.323j])
SIDES = {8: (20, 56), 16: (48, 112), 32: (96, 224)}  # what the output of each stride finds
REACH = 5  # each cell looks at this many cells on either side


def draw_face(image, left, top, side, tilt=0):
    """A copy of an RGB image with a marker in it, turned clockwise about its centre by `tilt` degrees."""
    drawn, centre = np.array(image, order="C"), complex(left, top) + (side - 1) / 2 * (1 + 1j)
    for colour, upper, lower in ((MAGENTA, -1 / 2, -1 / 6), (GREEN, 1 / 6, 1 / 2)):
        corners = np.array([-0.5 + upper * 1j, 0.5 + upper * 1j, 0.5 + lower * 1j, -0.5 + lower * 1j])
        corners = centre + corners * side * np.exp(1j * np.radians(tilt))
        points = np.stack([corners.real, corners.imag], 1)
        cv2.fillConvexPoly(drawn, (points * 16).round().astype(np.int32), colour, shift=4)
    return drawn


def face_frames(count, seed=0, height=96, width=128):
    """The frames of a clip: a marker that drifts over a smooth background of the seed's own."""
    random = np.random.default_rng(seed)
    scene = cv2.resize(random.integers(50, 200, (6, 8, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    side = min(height, width) // 2
    return [draw_face(scene, left, side // 2, side) for left in np.linspace(side // 4, side // 2, count)]


class _Graph:
    """Builds ONNX nodes. A value is a name; a number or an array becomes a constant."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def __call__(self, operation, *inputs, output=None, **attributes):
        from onnx import helper

        output = output or f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, list(map(self._name, inputs)), [output], **attributes))
        return output

    def _name(self, value):
        from onnx import numpy_helper

        if isinstance(value, str):
            return value
        array = value if getattr(value, "dtype", None) == np.int64 else np.asarray(value, np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def convolve(self, value, weights, bias=0, **attributes):
        bias = np.broadcast_to(bias, len(weights)).astype(float)
        return self("Conv", value, weights, bias, kernel_shape=weights.shape[2:], **attributes)

    def mix(self, value, matrix, bias=0):
        """Linear combinations of the channels."""
        return self.convolve(value, np.array(matrix, float)[..., None, None], bias)

    def divide(self, above, below, channels):
        """OpenCV pads channels to a whole block with zeros, and their 0 / 0 spreads. So fill the block."""
        widen = np.eye(16, channels)
        return self.mix(self("Div", self.mix(above, widen), self.mix(below, widen, 1e-4)), widen.T)

    def gate(self, value):
        """0 below 0, and 1 above 1."""
        return self("HardSigmoid", value, alpha=1.0, beta=0.0)


def _moments(graph, masks, stride):
    """Around each cell, in cells: the two colours' areas, and their centroids as x, y, x, y."""
    y, x = (np.mgrid[:stride, :stride] + 0.5) / stride
    within = np.zeros((6, 2, stride, stride))
    within[:3, 0] = within[3:, 1] = np.array([np.ones_like(x), x, y]) / stride**2
    cells = graph.convolve(masks, within, strides=[stride] * 2)
    y, x = np.mgrid[-REACH : REACH + 1, -REACH : REACH + 1]
    around = np.eye(6)[..., None, None] * np.ones(x.shape)
    around[1, 0] = around[4, 3] = x
    around[2, 0] = around[5, 3] = y
    sums, pick = graph.convolve(cells, around, pads=[REACH] * 4), np.eye(6)
    centroids = graph.divide(graph.mix(sums, pick[[1, 2, 4, 5]]), graph.mix(sums, pick[[0, 0, 3, 3]]), 4)
    return graph.mix(sums, pick[[0, 3]]), centroids


def _points(offsets):
    """The matrix from the centroids to points on the marker. From magenta to green is 2/3 of a side, downwards."""
    rows = []
    for turn in np.asarray(offsets) * -1.5j:
        a, b = turn.real, turn.imag
        rows += [[0.5 - a, b, 0.5 + a, -b], [-b, 0.5 - a, b, 0.5 + a]]
    return rows


def _outputs(graph, masks, stride):
    areas, centroids = _moments(graph, masks, stride)
    centre = graph.mix(centroids, _points([0j]))
    down = graph.mix(centroids, [[-1.5, 0, 1.5, 0], [0, -1.5, 0, 1.5]])
    square = graph.mix(graph("Mul", down, down), [[1, 1], [1, 1]], 1e-4)  # the side, squared, twice
    least, most = (np.array(SIDES[stride]) / stride) ** 2
    conditions = [  # each holds where it is positive
        graph.mix(centre, [[1, 0], [0, 1], [-1, 0], [0, -1]], [0.25, 0.25, 1.25, 1.25]),  # the centre is in this cell
        graph.mix(square, [[1, 0], [-1, 0]], [-least, most]),
        graph.mix(graph.divide(areas, square, 2), [[1, 0], [0, 1], [-1, 0], [0, -1]], [-0.15, -0.15, 0.45, 0.45]),
    ]
    held = graph.gate(graph.mix(graph("Concat", *conditions, axis=1), 100 * np.eye(10)))
    score = graph.gate(graph.mix(held, [[1] * 10], -9))
    box = graph("Concat", centre, graph("Log", graph("Sqrt", square)), axis=1)
    return {
        "cls": (score, 1),
        "obj": (score, 1),
        "bbox": (box, 4),
        "kps": (graph.mix(centroids, _points(LANDMARKS)), 10),
    }


def write_face_model(path):
    from onnx import TensorProto, helper

    graph, outputs = _Graph(), []
    # R + B - 2G is 510 for magenta and -510 for green. Other drawings of the tests stay within 400 of 0.
    masks = graph.gate(graph.mix("input", np.array([[1, -2, 1], [-1, 2, -1]]) / 30, -410 / 30))
    for stride in SIDES:
        for kind, (value, width) in _outputs(graph, masks, stride).items():
            rows = graph("Transpose", value, perm=[0, 2, 3, 1])
            name = graph("Reshape", rows, np.array([1, -1, width], np.int64), output=f"{kind}_{stride}")
            outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, f"cells_{stride}", width]))
    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 3, "height", "width"])
    whole = helper.make_graph(graph.nodes, "marker", [image], outputs, graph.constants)
    path.write_bytes(helper.make_model(whole, opset_imports=[helper.make_opsetid("", 13)]).SerializeToString())
    return str(path)
