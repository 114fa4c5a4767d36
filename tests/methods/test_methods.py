"""Each method against a slow, literal version of its equations, in float64."""

import copy
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from raybat import AdversarialStep, Settings, pixel_blur
from raybat.config import METHODS, make_settings
from raybat.kernels.blur.definition import pixel_blur_definition
from raybat.methods import perturbations
from raybat.methods.blurs import swapped_map
from raybat.methods.game import Pass, Target, unit_rms
from raybat.training.trainer import build_trainer

CASES = [{"method": name} for name in METHODS] + [
    {"vat_steps": 2},
    {"generator_swap": 0},
    {"generator_swap": 1 / 3},
    {"generator": "cyclegan"},
    {"pair_weight": 2},
]
LABELS = torch.tensor([0, 0, 0, 1, 1, 1])


def build(case, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.SiLU(), nn.Conv2d(6, 6, 3, 2), nn.BatchNorm2d(6), nn.SiLU()
    detector = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 2)).double()
    step = AdversarialStep(
        detector, Settings(**{"kernel_size": 5, "xi": 0.01, "vat_weight": 3, "pair_weight": 0, **case}), **options
    )
    for parameter in step.generators.parameters():  # off the zero start, where most gradients vanish
        parameter.data += 0.03 * torch.randn_like(parameter)
    return detector, step


def batch(seed=1):
    return torch.rand(6, 3, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def gradient(loss, point):
    point = point.detach().requires_grad_()
    return torch.autograd.grad(loss(point), point)[0]


def rms_one(direction):
    return torch.stack([one / one.square().mean().sqrt() for one in direction])


def literal_loss(f, generators, x, s):
    def ce(images):
        return F.cross_entropy(f(images), LABELS)

    def blur(rho):
        return pixel_blur_definition(x, rho, s.kernel_size)

    first, second = METHODS[s.method].blur, METHODS[s.method].second
    loss, x_b, uniform = ce(x), x, torch.ones_like(x[:, :1]) / s.blur_init
    if s.pair_weight:
        z = f(x).diff()[:, 0]
        loss = loss + s.pair_weight * (1 + (z[:3] - z[3:]).exp()).log().mean()
    if first == "gradient":
        rho = uniform + s.epsilon * rms_one(gradient(lambda rho: ce(blur(rho)), uniform))
        x_b = blur(rho.clamp(uniform / s.blur_range, uniform * s.blur_range))
    elif first == "random":
        x_b = blur(
            uniform * s.blur_range ** F.interpolate(torch.randn(6, 1, 8, 8, dtype=x.dtype), 16, mode="bicubic").tanh()
        )
    elif first:
        maps, swapped = (
            [],
            int(3 * s.generator_swap + torch.rand(())) if len(generators) == 2 and s.generator_swap else 0,
        )
        for i, label in enumerate(LABELS):
            if len(generators) == 2 and i % 3 < swapped:
                maps.append(generators[1 - label](x[i : i + 1]).detach())
            else:
                maps.append(generators[label % len(generators)](x[i : i + 1]))
        h = torch.cat(maps)
        x_b = blur(uniform * s.blur_range ** h.double().tanh())
    if first:
        loss = loss + ce(x_b)
    x_b = x_b.detach()

    if second == "fgsm":
        return loss + ce((x_b + s.epsilon * gradient(ce, x_b).sign()).clamp(0, 1))
    if second == "pgd":
        x_2 = (x_b + torch.empty_like(x_b).uniform_(-s.epsilon, s.epsilon)).clamp(0, 1)
        for _ in range(s.pgd_steps):
            x_2 = x_2 + 2.5 * s.epsilon / s.pgd_steps * gradient(ce, x_2).sign()
            x_2 = (x_b + (x_2 - x_b).clamp(-s.epsilon, s.epsilon)).clamp(0, 1)
        return loss + ce(x_2)
    if second == "flow":
        still = F.affine_grid(torch.eye(2, 3, dtype=x.dtype).expand(6, 2, 3), x.shape, align_corners=True)

        def warp(flow):
            return F.grid_sample(x_b, still + flow * 2 / 15, padding_mode="border", align_corners=True)

        # Bilinear sampling has a kink at zero flow, so its slope there is that of both sides.
        slope = sum(gradient(lambda flow: ce(warp(flow)), torch.full_like(still, side)) for side in (-1e-10, 1e-10))
        return loss + ce(warp(s.epsilon * slope.sign()))
    if second == "vat":
        held = f(x_b).softmax(1).detach()

        def kl(r):
            p = f((x_b + s.xi * r.tanh()).clamp(0, 1)).softmax(1)
            return (p * (p / held).log()).sum(1).mean()

        r = s.epsilon * rms_one(gradient(lambda images: -f(images).diff().abs().sum(), x_b))
        if s.vat_steps:
            r = torch.empty_like(x_b).uniform_(-s.epsilon, s.epsilon)
        for _ in range(s.vat_steps):
            r = s.epsilon * rms_one(gradient(kl, r))
        return loss + s.vat_weight * kl(r)
    return loss


def literal_gradients(case, seed=1):
    detector, step = build(case)
    torch.manual_seed(seed)
    loss = literal_loss(detector, getattr(step.generators, "members", []), batch(seed), step.settings)
    return torch.autograd.grad(loss, [*detector.parameters(), *step.generators.parameters()])


def step_gradients(case, seed=1, **options):
    detector, step = build(case, **options)
    for _ in range(2):  # a wrong use of DDP often shows only in the second step
        detector.zero_grad()
        step.generators.zero_grad()
        torch.manual_seed(seed)
        step(*batch(seed).chunk(2))
    return [parameter.grad for parameter in (*detector.parameters(), *step.generators.parameters())]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_follow_the_equations(case):
    torch.testing.assert_close(step_gradients(case), list(literal_gradients(case)), atol=1e-7, rtol=1e-5)


def one_rank(rank, folder):
    """Each rank also works out the equations for its own half, so that the two do that side by side."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(minutes=5), world_size=2, rank=rank)
    try:
        for case in CASES:
            mean = [literal.contiguous() / 2 for literal in literal_gradients(case, rank)]
            for literal in mean:
                dist.all_reduce(literal)
            found = step_gradients(case, seed=rank, distributed=True)
            torch.testing.assert_close(found, mean, atol=1e-7, rtol=1e-5, msg=str(case))
    finally:
        dist.destroy_process_group()


def test_two_ranks_give_the_mean_of_two_half_batches(tmp_path, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    other = torch.multiprocessing.spawn(one_rank, (str(tmp_path),), join=False)  # it is rank 0
    one_rank(1, tmp_path)
    assert other.join()


@pytest.mark.parametrize("method", METHODS)
def test_only_clean_images_update_the_running_statistics(method):
    detector, step = build({"method": method})
    twin = copy.deepcopy(detector)
    twin(batch())
    step(*batch().chunk(2))
    torch.testing.assert_close(list(detector.buffers()), list(twin.buffers()))


def anchor(images, logits, slope):
    return Pass(images, LABELS, logits, declared_gradient=slope)


def scene():
    detector, _ = build({})
    return detector, Target(detector, lambda images: F.cross_entropy(detector(images), LABELS)), batch()


@pytest.mark.parametrize("method", ["aat", "pgd"])
def test_additive_adversaries_raise_the_loss_within_epsilon(method):
    detector, target, x = scene()
    settings = Settings(method=method)
    changed = METHODS[method].adversaries[0].perturb(anchor(x, detector(x), gradient(target.loss, x)), target, settings)
    assert target.loss(changed) > target.loss(x)
    assert (changed - x).abs().max().item() == pytest.approx(settings.epsilon)
    assert changed.min() >= 0 and changed.max() <= 1


def test_the_flow_raises_the_loss_and_moves_at_most_epsilon_pixels():
    detector, target, x = scene()
    settings, slope = Settings(method="sat"), gradient(target.loss, x)
    assert target.loss(perturbations.flow(anchor(x, detector(x), slope), target, settings)) > target.loss(x)
    ramp = torch.arange(16.0, dtype=x.dtype).expand_as(x)  # its value is its position
    moved = perturbations.flow(anchor(ramp, detector(x), slope), target, settings)
    assert (moved - ramp).abs().max().item() == pytest.approx(settings.epsilon)


@pytest.mark.parametrize("steps", [0, 2])
def test_vat_beats_noise_within_xi(steps):
    detector, target, x = scene()
    settings = Settings(method="vat", vat_steps=steps, epsilon=4)
    toward = None if steps else gradient(lambda images: -detector(images).diff().abs().sum(), x)
    changed = perturbations.vat(anchor(x, detector(x), toward), target, settings)
    noisy = x + settings.xi * torch.randn_like(x).sign()
    assert 0.9 * settings.xi < (changed - x).abs().max() <= settings.xi * (1 + 1e-9)
    assert perturbations.kl_divergence(detector(changed), detector(x)) > 10 * perturbations.kl_divergence(
        detector(noisy), detector(x)
    )


@pytest.mark.parametrize("method", ["random_blur", "bat", "gen_bat", "two_gen_bat"])
def test_blur_adversaries_keep_to_their_range_and_raise_the_loss(method):
    detector, target, x = scene()
    step = AdversarialStep(detector, Settings(method=method, blur_init=0.8, blur_range=2, kernel_size=5))
    uniform = target.loss(pixel_blur(x, torch.full_like(x[:, :1], 1 / 0.8), 5))
    if list(step.generators.parameters()):
        assert torch.allclose(step.blur_map(*x.chunk(2)), torch.tensor(1 / 0.8, dtype=x.dtype))
        optimiser = torch.optim.Adam(step.generators.parameters(), 1e-2, maximize=True)
        for _ in range(5):
            optimiser.zero_grad()
            step(*x.chunk(2))
            optimiser.step()
    sigma = 1 / step.blur_map(*x.chunk(2))
    assert sigma.min() >= 0.4 - 1e-9 and sigma.max() <= 1.6 + 1e-9 and sigma.std() > 0.05
    if method != "random_blur":  # the control is no adversary
        assert target.loss(pixel_blur(x, 1 / sigma, 5)) > uniform


@pytest.mark.parametrize("method", METHODS)
def test_a_step_stays_on_its_device_and_never_reads_from_it(method):
    """The meta device holds no values and mixes with no CPU tensor, so it shows both faults without a GPU."""
    detector = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()).to("meta")
    step = AdversarialStep(detector, Settings(method=method, kernel_size=3))
    assert all(metric.is_meta for metric in step(*torch.empty(2, 3, 3, 8, 8, device="meta")).values())


@pytest.mark.parametrize(("half", "share"), [(1, 0.5), (3, 0.5), (2, 0.1), (4, 0.25)])
def test_the_share_of_swapped_images_holds_for_any_batch(half, share):
    """A stand-in for the generators marks each map with the generator that drew it."""
    marks = torch.tensor([-1.0, 1.0]).repeat_interleave(half).view(-1, 1, 1, 1)
    target, settings = Target(None, None, generate=lambda images: marks), Settings(generator_swap=share)
    torch.manual_seed(0)
    by_second = torch.stack([swapped_map(marks, target, settings) > 1 for _ in range(1000)]).view(-1, 2, half)
    assert by_second.float().mean((0, 2)).tolist() == pytest.approx([share, 1 - share], abs=0.04)


@pytest.mark.parametrize("steps", [0, 1])
def test_vats_direction_survives_fp16(steps):
    """The probing gradient underflows unless it goes through the trainer's loss scaler. The cosine is then 0.85."""

    def direction(precision):
        settings = make_settings({"preset": "demo", "method": "vat", "vat_steps": steps, "precision": precision})
        step, changes = build_trainer(settings, torch.device("cpu")).step, []

        def perturb(anchor, *others):
            changes.append(perturbations.vat(anchor, *others) - anchor.images)
            return anchor.images

        step.second = replace(step.second, perturb=perturb)
        torch.manual_seed(0)
        step(*F.interpolate(torch.rand(4, 3, 8, 8), 48, mode="bilinear").chunk(2))
        return changes[0].flatten(1)

    assert F.cosine_similarity(direction("fp16"), direction("fp32")).mean() > 0.97


def test_a_direction_of_zero_or_of_tiny_numbers_stays_finite():
    found = unit_rms(torch.stack([torch.zeros(3, 4, 4), torch.full((3, 4, 4), 1e-30)]))
    assert found.flatten(1).mean(1).tolist() == [0, 1]
