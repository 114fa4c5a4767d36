"""cloud/rayjob.yaml as Ray's autoscaler for KubeRay reads it, and cloud/Dockerfile."""

import re
import shlex

import ray
import typer
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from support import ROOT

from raybat import cli
from raybat.cluster.resources import GROW_TO, Nodes, _parse_nodes, scalable_nodes

JOB = yaml.safe_load((ROOT / "cloud/rayjob.yaml").read_text())["spec"]


def test_the_size_that_the_job_states_is_what_the_autoscaler_can_reach():
    cluster = JOB["rayClusterSpec"]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    stated = {variable["name"]: variable["value"] for variable in head["env"]}[GROW_TO]
    assert {Nodes(0, 0, 1), *(_parse_nodes(entry, GROW_TO) for entry in stated.split())} == set(scalable_nodes(config))
    assert cluster["rayVersion"] == ray.__version__ and cluster["authOptions"] == {"mode": "token"}


def test_the_jobs_command_parses_and_the_image_holds_what_an_aws_node_gets():
    _, script, *words = shlex.split(JOB["entrypoint"])
    assert typer.main.get_command(cli.app).commands["tune"].make_context("tune", words).params["out"]
    lines = re.findall("^COPY (.*) ", (ROOT / "cloud/Dockerfile").read_text(), re.MULTILINE)
    mounts = yaml.safe_load((ROOT / "cluster.yaml").read_text())["file_mounts"]
    assert set(" ".join(lines).split()) == set(mounts.values()) and (ROOT / script).exists()
