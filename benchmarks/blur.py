"""The blur, forward plus the gradient for the map: python -m benchmarks.blur [--no-compile]"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.textbook import factored, tap_loop, unfolded
from benchmarks.timing import DEVICE, in_turn, show
from raybat import pixel_blur
from raybat.device import keep_freed_memory
from raybat.terminal import table

SHAPE = (32 if DEVICE.type == "cuda" else 8, 3, 256, 256)


def both_ways(blur: Any, shape: tuple[int, ...] = SHAPE, size: int = 9, for_images: bool = False) -> Callable[[], Any]:
    torch.manual_seed(0)
    images, grad = torch.rand(shape, device=DEVICE, requires_grad=for_images), torch.randn(shape, device=DEVICE)
    inv_sigma = (4 ** torch.randn(shape[0], 1, *shape[2:], device=DEVICE).tanh()).requires_grad_()
    return lambda: torch.autograd.grad(blur(images, inv_sigma, size), [inv_sigma, *[images] * for_images], grad)


def main(compiled: tuple[str, ...] = ("tap loop", "unfold", "factored")) -> None:
    keep_freed_memory()  # it helps the baselines most
    forms = {"tap loop": tap_loop, "unfold": unfolded, "factored": factored}
    calls = {"raybat": both_ways(pixel_blur), **{name: both_ways(form) for name, form in forms.items()}}
    calls |= {f"compiled {name}": both_ways(torch.compile(forms[name], dynamic=False)) for name in compiled}
    for name, call in calls.items():
        torch.testing.assert_close(call(), calls["raybat"](), atol=1e-3, rtol=1e-3, msg=name)
    calls["raybat, with the image's gradient"] = both_ways(pixel_blur, for_images=True)
    # Forward reads 4 planes and writes 3; backward reads 7 and writes 1. A copy of 7.5 planes moves as much.
    source = torch.rand(SHAPE[0] * 15 // 2, *SHAPE[2:], device=DEVICE)
    target = torch.empty_like(source)
    show(f"Blur of {SHAPE}, k = 9", in_turn(calls | {"moving its bytes": lambda: target.copy_(source)}))

    cases = [(SHAPE, size) for size in (9, 3, 15, 31)]
    cases += [((SHAPE[0] - 1, 3, 255, 257), 9), ((SHAPE[0] * 7, 3, 97, 101), 9), ((1, 3, 1080, 1921), 9)]
    timings = in_turn({str(case): both_ways(pixel_blur, *case) for case in cases})
    each = [
        timing.median / (shape[0] * shape[2] * shape[3])
        for (shape, _), timing in zip(cases, timings.values(), strict=True)
    ]
    rows = [
        [*case, timing, f"{own / each[0]:.2f}", f"{(case[1] / 9) ** 2:.2f}"]
        for case, timing, own in zip(cases, timings.values(), each, strict=True)
    ]
    print(f"\n{table(['shape', 'k', 'ms: median (range)', 'per pixel, against the first', '(k / 9)²'], rows)}")


if __name__ == "__main__":
    main(()) if "--no-compile" in sys.argv else main()
