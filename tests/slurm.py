"""cloud/slurm.sbatch on a real SLURM with two nodes, both on this machine: python tests/slurm.py

Too slow for the test suite. It needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2. It all happens in
a network namespace of its own, which has only a loopback interface. The nodes' GPUs are only numbers.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from support import ROOT
from support.processes import find_marked_processes, find_workers, run_in_background, to_set_options, wait_until
from support.training import TINY, make_store

import raybat
from raybat.data.synthetic import write_synthetic

NODES = {"one": "192.0.2.1", "two": "192.0.2.2"}
EPOCHS, PATIENCE = 30, 400
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=DEFAULT CPUs=2 RealMemory=99000 Gres=gpu:2
NodeName=one NodeHostname=localhost NodeAddr={one} Port=17001
NodeName=two NodeHostname=localhost NodeAddr={two} Port=17002
PartitionName=all Nodes=one,two Default=YES State=UP
"""


def sh(*words):
    return subprocess.check_output(list(map(str, words)), text=True, cwd=ROOT).strip()


def field(job, name):
    return re.search(rf"\b{name}=(\S*)", sh("scontrol", "show", "job", job))[1]


def has_ended(job):
    return field(job, "JobState") in ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT")


def start_slurm(stack, folder):
    socket.sethostname("localhost")
    sh("ip", "link", "set", "lo", "up")
    for address in NODES.values():
        sh("ip", "address", "add", f"{address}/32", "dev", "lo")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, **NODES))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    os.environ.update(SLURM_CONF=f"{folder}/slurm.conf", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for daemon in (["slurmctld"], *(["slurmd", "-N", node] for node in NODES)):
        stack.enter_context(run_in_background([*daemon, "-D"], folder / "slurm.log"))
    wait_until(lambda: sh("sinfo", "--noheader", "--format=%D %T") == "2 idle", 60)


def submit(stack, log, *words):
    """Everything that the job starts carries the mark of its log."""
    log.touch()
    stack.enter_context(run_in_background(["true"], log))  # whose end ends all that is left with this mark
    marks = f"--export=ALL,RAYBAT_TEST_MARK={log},SPT_NOENV=1"
    options = ["--parsable", "--cpus-per-task=1", f"--output={log}", marks]
    return sh("sbatch", *options, "cloud/slurm.sbatch", *words)


def nodes_that_train(log):
    with suppress(psutil.Error):
        return {worker.environ()["SLURMD_NODENAME"] for worker in find_workers(log, "trial")}


def check(stack, folder):
    store = make_store(write_synthetic(folder / "drawn", 30, 2, kinds=("Blend",)), folder / "store")
    out, log, folders = folder / "a run", folder / "search.log", set(Path("/tmp").glob("raybat-*"))
    search = ["tune", "--data", store.place, "--out", out, "--trials", 2, "--robustness", "none", "--no-pruning"]
    search += ["--gpus-per-worker", 0, *to_set_options(TINY | {"epochs": EPOCHS, "method": "plain"})]
    kept = {}

    def histories():
        return {name: trial.history for name, trial in raybat.status(out).run.trials.items()}

    def new_epochs(job):
        before = log.read_text().count(": objective ")
        wait_until(lambda: log.read_text().count(": objective ") > before or has_ended(job), PATIENCE)
        assert not has_ended(job)

    def left_nothing():
        wait_until(lambda: not find_marked_processes(str(log)), 60)
        assert set(Path("/tmp").glob("raybat-*")) <= folders
        now = histories()
        assert all(now[name][: len(history)] == history for name, history in kept.items())  # timestamps and all
        kept.update(now)
        return sum(map(len, kept.values()))

    job, other = submit(stack, log, *search), submit(stack, folder / "other.log", "inspect", store.place)
    wait_until(lambda: "Ray is up" in log.read_text() or has_ended(job), PATIENCE)
    (address,) = re.findall(r"Ray is up on \S+, at (\S+)\.", log.read_text())
    stranger = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "another token"}
    asked = subprocess.run(["ray", "status", "--address", address], env=stranger, capture_output=True, text=True)
    assert asked.returncode and re.search("authenticat", asked.stdout + asked.stderr, re.I), asked
    print("The job's Ray refuses another token.", flush=True)

    wait_until(lambda: has_ended(other), PATIENCE)
    assert field(other, "JobState") == "COMPLETED" and not has_ended(job)
    print("A second job came and went on the same two nodes.", flush=True)

    wait_until(lambda: nodes_that_train(log) == set(NODES) or has_ended(job), PATIENCE)
    new_epochs(job)
    sh("scancel", job)
    wait_until(lambda: has_ended(job), PATIENCE)
    print(f"Trials ran on both nodes, and the job was cancelled with {left_nothing()} epochs kept.", flush=True)

    job = submit(stack, log, *search)
    new_epochs(job)
    sh("scancel", "--batch", "--signal=USR1", job)  # what SLURM sends before the time limit
    wait_until(lambda: field(job, "JobState") == "PENDING" or has_ended(job), PATIENCE)
    assert field(job, "Restarts") == "1"
    print(f"Submitted again, it went on, and requeued itself with {left_nothing()} epochs kept.", flush=True)

    sh("scontrol", "update", f"JobId={job}", "StartTime=now")  # a requeued job would wait two minutes
    wait_until(lambda: has_ended(job), PATIENCE)
    assert field(job, "JobState") == "COMPLETED" and raybat.status(out).state == "finished"
    print(f"It finished with {left_nothing()} epochs, and trained none of the kept ones again.", flush=True)
    assert len(kept["trial-000"]) == EPOCHS and (out / "report.html").exists()
    assert log.read_text().count("To go on: raybat tune") == 2 and "Traceback" not in log.read_text()


def main():
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        try:
            start_slurm(stack, Path(name))
            check(stack, Path(name))
        except BaseException:
            for log in sorted(Path(name).glob("*.log"), reverse=True):
                print(f"--- {log.name}\n{log.read_text()[-8000:]}")
            raise


if __name__ == "__main__":
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", "--uts", sys.executable, __file__, "--inside"])
    main()
