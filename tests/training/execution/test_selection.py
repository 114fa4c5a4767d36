"""The choice among probed modes, and the sharing of a GPU. The probe's results are given here."""

import pytest
import torch
from support import ROOT
from support.training import CPU

import raybat
from raybat import RaybatError
from raybat.config import make_settings
from raybat.training.execution import selection
from raybat.training.execution.mode import EAGER
from raybat.training.execution.probe import ProbeResult
from raybat.training.execution.selection import ExecutionPlan, Workload, plan_execution
from raybat.training.execution.sharing import count_trials_per_gpu

GPU = torch.device("cuda", 0)
GIB = 2**30
RESULTS = {
    "eager": ProbeResult(step_seconds=0.06, segment_setup_seconds=0.2),
    "cuda_graph": ProbeResult(step_seconds=0.03, segment_setup_seconds=0.8),
    "compile": ProbeResult(step_seconds=0.04, segment_setup_seconds=0.2, process_setup_seconds=150),
    "compile+cuda_graph": ProbeResult(step_seconds=0.02, segment_setup_seconds=0.8, process_setup_seconds=150),
}
SHORT, LONG = Workload(5000, 30), Workload(10**6, 30)


@pytest.fixture
def choose_mode(monkeypatch):
    """Return a function that gives the chosen mode's name, and the names of the modes that were probed."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(selection, "compute_probe_key", lambda *_: "key")

    def choose(workload, rejected=(), cached=(), device=GPU, world_size=1, **values):
        probed = []

        class GivenProber:
            def __init__(self, settings, device):
                pass

            def read_cached_result(self, mode):
                return RESULTS[str(mode)] if str(mode) in cached else None

            def probe(self, mode, extra_timeout_seconds=0):
                probed.append(str(mode))
                return ProbeResult(rejection="wrong") if str(mode) in rejected else RESULTS[str(mode)]

        monkeypatch.setattr(selection, "Prober", GivenProber)
        return str(plan_execution(make_settings(values), device, world_size, workload).mode), probed

    return choose


@pytest.mark.parametrize(
    ("workload", "options", "expected_mode", "expected_probes"),
    [
        (Workload(100), {}, "eager", []),
        (SHORT, {}, "cuda_graph", ["eager", "cuda_graph"]),
        (Workload(600, 100), {}, "eager", ["eager", "cuda_graph"]),  # the captures cost more than they save
        (LONG, {}, "compile+cuda_graph", ["eager", "cuda_graph", "compile+cuda_graph"]),
        (LONG._replace(max_seconds=300), {}, "cuda_graph", ["eager", "cuda_graph"]),
        (SHORT, {"cached": ["compile+cuda_graph"]}, "cuda_graph", ["eager", "cuda_graph"]),
        (Workload(20_000), {"cached": ["compile+cuda_graph"]}, "compile+cuda_graph", ["eager", "cuda_graph"]),
        (LONG, {"rejected": ["cuda_graph"]}, "compile", ["eager", "cuda_graph", "compile"]),
        (
            LONG,
            {"rejected": ["compile+cuda_graph"]},
            "cuda_graph",
            ["eager", "cuda_graph", "compile+cuda_graph", "compile"],
        ),
        (LONG, {"rejected": ["eager"]}, "eager", ["eager"]),
        (LONG, {"optimiser": "radam"}, "compile", ["eager", "compile"]),
        (SHORT, {"precision": "fp16"}, "eager", ["eager"]),
        (LONG, {"world_size": 2}, "eager", []),
        (LONG, {"device": CPU}, "eager", []),
        (LONG, {"device": CPU, "cuda_graph": True}, "eager", []),
        (LONG, {"compile": False, "cuda_graph": False}, "eager", ["eager"]),
        (Workload(1), {"cuda_graph": True}, "cuda_graph", ["eager", "cuda_graph"]),
        (Workload(1), {"cuda_graph": True, "rejected": ["cuda_graph"]}, "eager", ["eager", "cuda_graph"]),
        (Workload(1), {"compile": True, "world_size": 2}, "compile", ["eager", "compile"]),
        (Workload(1), {"compile": True, "device": CPU, "rejected": ["compile"]}, "eager", ["eager", "compile"]),
    ],
)
def test_plan_execution_chooses_verified_mode_that_repays(
    choose_mode, workload, options, expected_mode, expected_probes
):
    assert choose_mode(workload, **options) == (expected_mode, expected_probes)


@pytest.mark.parametrize("plugin", ["adversary", "backbone", "loss"])
def test_plan_execution_replays_plugin_only_on_request(choose_mode, plugin):
    raybat.load_plugins(ROOT / f"examples/plugin_{plugin}.py")
    values = {"adversary": {"method": "tint"}, "backbone": {"backbone": "three_convs"}, "loss": {"compact_weight": 1}}[
        plugin
    ]
    assert choose_mode(SHORT, **values)[0] == "eager"
    assert choose_mode(SHORT, cuda_graph=True, **values)[0] == "cuda_graph"


@pytest.mark.parametrize("key", ["compile", "cuda_graph"])
def test_mode_settings_parse_as_typed(key):
    texts = ["auto", " AUTO ", "true", "False", "yes", "0", True]
    assert [getattr(make_settings({key: text}), key) for text in texts] == [
        "auto",
        "auto",
        True,
        False,
        True,
        False,
        True,
    ]
    with pytest.raises(RaybatError, match=f"Setting {key}=fast: must be auto, true or false"):
        make_settings({key: "fast"})


@pytest.mark.parametrize(
    ("busy_seconds", "segment_count", "memory_gib", "expected"),
    [(0.05, 1, 80, 1), (0.05, 100, 80, 2), (0.02, 1, 80, 3), (0.001, 1, 80, 4), (0.001, 1, 24, 2), (0.001, 1, 8, 1)],
)
def test_count_trials_per_gpu_follows_idle_time_and_memory(busy_seconds, segment_count, memory_gib, expected):
    result = ProbeResult(
        step_seconds=0.05,
        busy_seconds=busy_seconds,
        segment_setup_seconds=0.5,
        memory_bytes=3 * GIB,
        device_memory_bytes=memory_gib * GIB,
    )
    plan = ExecutionPlan(EAGER, Workload(5000, segment_count), "key", {EAGER: result})
    assert count_trials_per_gpu([plan]) == expected
    assert count_trials_per_gpu([plan, ExecutionPlan()]) == 1  # one step shape was not measured
