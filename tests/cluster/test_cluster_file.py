"""cluster.yaml and cloud/aws.yaml, against a local stand-in for AWS and a head on this machine."""

import json
import os
import re
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.autoscaler._private.util import hash_runtime_conf, prepare_config, validate_config
from support import ROOT
from support.media import write_files
from support.processes import (
    find_free_port,
    make_offline_ray_environment,
    run_in_background,
    to_set_options,
    wait_until,
)
from support.training import TINY

from raybat.storage import Location

TEXT = (ROOT / "cluster.yaml").read_text()
RECIPE = yaml.safe_load(TEXT)
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_it_passes_rays_validation():
    config = prepare_config(yaml.safe_load(TEXT))
    validate_config(config)
    commands = json.dumps([config[key] for key in config if key.endswith("commands")])
    assert "0.0.0.0" not in commands and "ray-wheels" not in commands and "RAY_AUTH_MODE=token" in commands


def test_a_node_stops_its_old_ray_before_it_starts_one():
    for key in ("head_start_ray_commands", "worker_start_ray_commands"):
        assert re.findall("ray (stop|start)", " ".join(RECIPE[key])) == ["stop", "start"]


def test_nodes_get_what_an_install_needs_and_neither_data_nor_an_environment(tmp_path, monkeypatch):
    needed = [
        "raybat/cli.py",
        "jobs/tune_ct2.py",
        "search_spaces/ct2.yaml",
        "cloud/requirements.lock",
        "pyproject.toml",
    ]
    needed += [PROJECT["readme"], *PROJECT["license-files"]]
    monkeypatch.chdir(write_files(tmp_path, needed))
    mounts = RECIPE["file_mounts"]

    def changes_the_hash(*paths):
        before = hash_runtime_conf(mounts, None, {}, True)[1]
        write_files(tmp_path, paths, b"changed")
        return hash_runtime_conf(mounts, None, {}, True)[1] != before

    (tmp_path / "examples").mkdir()
    assert not changes_the_hash(".venv/lib/torch.so", "FaceForensics++/000.mp4", "runs/ct2/run.json")
    assert all(map(changes_the_hash, needed))
    assert all(there == f"~/raybat/{here}" and (ROOT / here).exists() for there, here in mounts.items())


def test_the_lock_pins_all_that_the_project_asks_for():
    lines = [line for line in (ROOT / "cloud/requirements.lock").read_text().splitlines() if not line.startswith("#")]
    pins = dict(re.fullmatch(r"([\w.-]+)==([\w.]+)(?: ; [^/]+)?", line).groups() for line in lines)
    for wanted in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["aws"]):
        pinned = pins.get(canonicalize_name(wanted.name))
        assert pinned and pinned in wanted.specifier, f"{wanted}: run the command at the top of the lock"


@pytest.mark.parametrize(("driver", "accepted"), [("570.172.08", False), ("580.65.06", True), ("", True)])
def test_an_image_with_an_old_driver_is_refused(driver, accepted, tmp_path):
    write_files(tmp_path, {"modinfo": f"#!/bin/sh\necho {driver}"})
    (tmp_path / "modinfo").chmod(0o755)
    (check,) = (command for command in RECIPE["setup_commands"] if "modinfo" in command)
    done = subprocess.run(["/bin/bash", "-c", check], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode == 0, "needs 580" not in done.stdout) == (accepted, accepted)


@pytest.mark.ray
def test_ray_up_and_down_leave_only_a_narrow_firewall_and_roles(aws, tmp_path):
    given = {"Bucket": "bucket", "SshFrom": "203.0.113.7/32"}
    parameters = [{"ParameterKey": key, "ParameterValue": value} for key, value in given.items()]
    template = (ROOT / "cloud/aws.yaml").read_text()
    stacks, ec2, iam = map(aws, ("cloudformation", "ec2", "iam"))
    stacks.create_stack(
        StackName="raybat", TemplateBody=template, Parameters=parameters, Capabilities=["CAPABILITY_IAM"]
    )
    group = stacks.describe_stacks()["Stacks"][0]["Outputs"][0]["OutputValue"]
    image = ec2.describe_images()["Images"][0]["ImageId"]
    edited = TEXT.replace("sg-EDIT", group).replace("ami-EDIT", image).replace("s3://EDIT", "s3://bucket")
    stand_in = f'#!/bin/sh\necho "$0 $*" >> {tmp_path}/remote\n'
    write_files(tmp_path, {"cluster.yaml": edited, "bin/ssh": stand_in, "bin/rsync": stand_in})
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    environment = os.environ | make_offline_ray_environment(tmp_path / "home")
    environment["PATH"] = f"{tmp_path}/bin:{environment['PATH']}"

    def ray(*words):
        done = subprocess.run(
            ["ray", *words, "-y", tmp_path / "cluster.yaml"], env=environment, capture_output=True, cwd=ROOT
        )
        assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
        return [machine for each in ec2.describe_instances()["Reservations"] for machine in each["Instances"]]

    (head,) = ray("up", "--no-config-cache")
    assert [each["GroupId"] for each in head["SecurityGroups"]] == [group]
    assert head["IamInstanceProfile"]["Arn"].endswith("raybat-head")
    rules = [rule for each in ec2.describe_security_groups()["SecurityGroups"] for rule in each["IpPermissions"]]
    assert [(r["FromPort"], r["ToPort"], ip["CidrIp"]) for r in rules for ip in r["IpRanges"]] == [
        (22, 22, given["SshFrom"])
    ]
    roles = [role["RoleName"] for role in iam.list_roles()["Roles"]]
    assert len(roles) == 2
    for role in roles:
        assert not iam.list_attached_role_policies(RoleName=role)["AttachedPolicies"]
        names = iam.list_role_policies(RoleName=role)["PolicyNames"]
        policies = [iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"] for name in names]
        statements = [statement for policy in policies for statement in policy["Statement"]]
        storage = {s["Resource"] for s in statements if "s3:" in str(s["Action"])}
        assert storage == {"arn:aws:s3:::bucket", "arn:aws:s3:::bucket/*"}
        assert ("ec2:RunInstances" in str(statements)) == ("Head" in role)
    sent = (tmp_path / "remote").read_text()
    assert "~/raybat/cloud/install.sh" in sent and "ray start --head" in sent and ".ray/auth_token" in sent
    assert [machine["State"]["Name"] for machine in ray("down")] == ["terminated"]


@pytest.mark.ray
def test_a_submitted_job_scales_gpu_workers_up_from_zero_and_sends_them_its_plugin(aws, tmp_path):
    """Ray's own autoscaler starts the worker, on this machine, with a GPU that is only a number."""
    port, dashboard, log = find_free_port(), find_free_port(), tmp_path / "log"
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "head_node_id": "f" * 51 + "00000",
        **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
    }
    kinds = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "one_gpu": {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "max_workers": 1},
    }
    cluster = prepare_config(yaml.safe_load(TEXT)) | {"provider": provider, "file_mounts": {}}
    cluster |= {"head_node_type": "ray.head.default", "available_node_types": kinds}
    environment = make_offline_ray_environment(tmp_path / "home") | {
        "RAYBAT_STORAGE": "s3://bucket/runs",
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_CLOUD_INSTANCE_ID": provider["head_node_id"],
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": provider["head_node_id"],
        "RAY_NODE_TYPE_NAME": "ray.head.default",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    file = tmp_path / "home/ray_bootstrap_config.yaml"  # where `ray up` leaves it
    file.write_text(yaml.safe_dump(cluster))
    start = f"ray start --head --block --num-cpus=0 --num-gpus=0 --port={port} --dashboard-port={dashboard}"
    with run_in_background([*start.split(), f"--autoscaling-config={file}"], log, **environment):
        wait_until(lambda: "Ray runtime started" in log.read_text())

        plugin = tmp_path / "mine.py"
        on_the_cpu = "from raybat import device\ndevice.claim_device = lambda *_: device.CPU\n"
        plugin.write_text((ROOT / "tests/searched_plugin.py").read_text() + on_the_cpu)  # its GPU cannot be used
        job = f"ray job submit -- python jobs/tune_ct2.py --space=darken --trials=2 --robustness=none --plugin={plugin}"
        settings = TINY | {"backbone": "shipped_net"}
        with run_in_background([*job.split(), *to_set_options(settings)], tmp_path / "job", **environment) as submitted:
            runs = Location.of("s3://bucket/runs")
            wait_until(lambda: any(name.startswith("demo-") for name in runs.names()) or submitted.poll() is not None)
            os.remove(plugin)  # before the worker's node exists
            submitted.wait(400)
    printed = (tmp_path / "job").read_text()
    assert submitted.returncode == 0 and "A trial has 1 GPU and 1 CPU core." in printed, printed
    assert "trial-001 starts: dark_levels=" in printed and "Report: s3://bucket/runs/demo-darken-" in printed
