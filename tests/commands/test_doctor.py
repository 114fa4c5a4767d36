"""`raybat doctor` on one machine. The test with several nodes in cluster/test_cluster.py runs it on a cluster."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from support.processes import run_cli

from raybat import RaybatError, doctor
from raybat.checks import computing, machine
from raybat.checks.examination import Examination
from raybat.checks.findings import FAILED, OK, WARNING, attempt
from raybat.cluster.resources import Allocation
from raybat.data.store import Store
from raybat.device import CPU
from raybat.installation import get_installation
from raybat.storage import Location

no_gpu = pytest.mark.skipif(machine.has_gpu(), reason="there is a GPU")


@no_gpu
def test_a_sound_machine_passes_and_keeps_its_files_and_random_state(face_model, store, tmp_path):
    state = torch.get_rng_state()
    diagnosis = doctor(storage=tmp_path, data=[store], face_model=face_model)
    (found,) = diagnosis.findings.values()
    checks = "versions", "GPU and driver", "compiler", "kernel", "mixed precision", "execution mode"
    checks += "storage", "disk", "all-reduce"
    checks += "face model", f"data {store.place}"
    assert {check: one.result for check, one in found.items()} == dict.fromkeys(checks, OK), found
    assert diagnosis.passed and str(diagnosis).endswith("No check failed.")
    assert not os.listdir(tmp_path) and torch.equal(state, torch.get_rng_state())


@no_gpu
def test_each_failure_names_its_remedy_and_stops_no_other_check(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").write_text("neither a folder nor a model")
    usage = shutil.disk_usage(".")._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr("raybat.cluster.examining.has_gpu", lambda: True)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    diagnosis = doctor(storage=tmp_path / "file", face_model=tmp_path / "file")
    (found,) = diagnosis.findings.values()
    failed = dict.fromkeys(["GPU and driver", "disk", "face model", "storage"], FAILED)
    assert {check: one.result for check, one in found.items()} == failed | {"versions": OK, "compiler": WARNING}
    assert not diagnosis.passed and all(found[check].remedy for check in failed)
    assert all(word in str(diagnosis) for word in ("apt install gcc", "RAYBAT_CACHE", "--face-model", "credentials"))
    status, printed = run_cli(capsys, "doctor", "--storage", tmp_path)
    assert status == 1 and printed.endswith("Some checks failed.\n")


def test_a_store_that_was_copied_in_part_or_is_none_fails_its_own_check(store, tmp_path, monkeypatch):
    monkeypatch.setattr("raybat.cluster.examining.examine", lambda *_: {})
    copy = shutil.copytree(store.place.uri, tmp_path / "copy")
    shard = next(copy.glob("crops/*.rgb"))
    shard.unlink()
    (found,) = doctor(storage=tmp_path, data=[copy, tmp_path]).findings.values()
    assert found[f"data {copy}"][:2] == (FAILED, f"1 shard missing or cut short, such as {shard}")
    assert found[f"data {tmp_path}"].result == FAILED and "face model" in found


def test_a_node_with_other_versions_or_other_source_is_refused():
    here = get_installation()
    here.check_worker()
    replace(here, host="head").check_worker()
    for changed in ("raybat's source", "torch"):
        other = replace(here, versions=tuple((dict(here.versions) | {changed: "0.1"}).items()))
        other.check_worker()
        with pytest.raises(RaybatError, match=rf"it has {changed} \S+, not 0\.1\. Install the same"):
            Allocation(1, 0, 1, replace(other, host="head")).claim()


def test_a_head_is_asked_for_storage_that_it_cannot_see_and_for_no_step(tmp_path):
    found = Examination(get_installation(), Location.of(tmp_path / "elsewhere"), ()).run(False, computes=False)
    assert list(found) == ["versions", "storage", "disk"] and "mounted on every node" in found["storage"].remedy


def test_a_remote_store_must_fit_the_disk_and_batches_the_shared_memory(aws, store, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYBAT_CACHE", str(tmp_path))
    monkeypatch.setattr(machine, "SHARED_MEMORY", tmp_path)
    for file in store.place.walk():
        Location(f"s3://bucket/large/{file.path}").write_bytes((store.place / file.path).read_bytes())
    usage = shutil.disk_usage(".")._replace(free=machine.SPARE_BYTES + 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert machine.disk([store], True).result == OK
    found = attempt(lambda: machine.disk([Store("s3://bucket/large")], False), "")
    assert found.result == FAILED and "s3://bucket/large need" in found.detail and "RAYBAT_CACHE" in found.remedy
    monkeypatch.setattr(machine, "LEAST_SHARED_BYTES", 2 * machine.SPARE_BYTES)
    assert "--shm-size" in machine.disk([], True).remedy


def test_wrong_numbers_in_mixed_precision_are_found(monkeypatch):
    convolve = torch.nn.functional.conv2d

    def faulty(*arguments):
        out = convolve(*arguments)
        return out.flip(1) if out.dtype == torch.bfloat16 else out

    monkeypatch.setattr(torch.nn.functional, "conv2d", faulty)
    assert "precision=fp32" in computing.mixed_precision(CPU).remedy
