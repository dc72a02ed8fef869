"""The `ray up` files, checked without a cloud. No client is made, so nothing looks for credentials."""

import copy
import json
import re
import subprocess
import tomllib
from functools import cache, reduce
from importlib import resources
from pathlib import Path

import pytest
import ray
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config, validate_config
from support import ROOT

NAMES = ["on-premises", "aws", "gcp"]
RAY = Path(ray.__file__).parent
PINNED = re.search(r"==(\S+)", (ROOT / "cluster/requirements.txt").read_text())[1]
SCHEMA = json.loads((RAY / "autoscaler/ray-schema.json").read_text())


def load(name):
    return yaml.safe_load((ROOT / f"cluster/{name}.yaml").read_text())


def check(config):
    """Ray's own validation, and then what it lets through."""
    prepared = prepare_config(copy.deepcopy(config))
    if ray.__version__ == PINNED or "auth_mode" in SCHEMA["properties"]:
        validate_config(prepared)
    else:  # an older launcher than the files are for
        validate_config({key: value for key, value in prepared.items() if key != "auth_mode"})
    for section in ("provider", "auth"):
        unknown = set(config[section]) - set(SCHEMA["properties"][section]["properties"])
        assert not unknown, f"unknown under {section}: {unknown}"
    for node in config.get("available_node_types", {}).values():
        {"aws": check_ec2, "gcp": check_gce}[config["provider"]["type"]](node["node_config"])
    mounts = config["file_mounts"]
    for source in set(mounts.values()) - {"./dist"}:  # which the user builds
        assert (ROOT / source).is_dir(), f"no folder {source}"
    commands = "\n".join(line for key in prepared if key.endswith("_commands") for line in prepared[key])
    for folder, script in re.findall(r"bash (\S+)/(\S+)", commands):
        assert (ROOT / mounts[folder] / script).is_file(), f"no script {script}"
    return commands


@cache
def ec2():
    from botocore import loaders, model

    return model.ServiceModel(loaders.Loader().load_service_model("ec2", "service-2"))


def check_ec2(node):
    from botocore.validate import validate_parameters

    request = ec2().operation_model("RunInstances").input_shape
    validate_parameters({"MinCount": 1, "MaxCount": 1, **node}, request)
    assert node["InstanceType"] in request.members["InstanceType"].enum, node["InstanceType"]


@cache
def gce():
    description = resources.files("googleapiclient") / "discovery_cache/documents/compute.v1.json"
    return json.loads(description.read_bytes())["schemas"]


def check_gce(value, schema=None):
    schema = schema or gce()["Instance"]
    schema = gce()[schema["$ref"]] if "$ref" in schema else schema
    if schema["type"] == "object":
        for key, item in value.items():
            assert key in schema["properties"], f"unknown field {key}"
            check_gce(item, schema["properties"][key])
    elif schema["type"] == "array":
        for item in value:
            check_gce(item, schema["items"])
    else:
        assert value in schema.get("enum", [value]), f"unknown value {value}"


@pytest.mark.parametrize("name", NAMES)
def test_the_file_is_valid_and_inherits_none_of_rays_risky_defaults(name):
    config = load(name)
    commands = check(config)
    assert config["auth_mode"] == "token"
    assert "0.0.0.0" not in commands and "ray-wheels" not in commands
    assert all(script in commands for script in ("setup.sh", "start.sh head", "start.sh worker"))


WORKER = ("available_node_types", "worker", "node_config")


@pytest.mark.parametrize(
    ("name", "path", "key", "value", "named"),
    [
        ("on-premises", (), "setup_comands", [], "setup_comands"),
        ("on-premises", ("auth",), "ssh_privat_key", "key", "ssh_privat_key"),
        ("on-premises", ("file_mounts",), "~/x", "./experimnets", "experimnets"),
        ("on-premises", (), "setup_commands", ["bash ~/coded-exec/cluster/stup.sh"], "stup.sh"),
        ("aws", ("provider",), "cache_stoped_nodes", False, "cache_stoped_nodes"),
        ("aws", WORKER, "SecurityGroupId", ["sg-1"], "SecurityGroupId"),
        ("aws", WORKER, "InstanceType", "m7i.xlarg", "m7i.xlarg"),
        ("gcp", (*WORKER, "disks", 0, "initializeParams"), "diskSizeGB", 9, "diskSizeGB"),
        ("gcp", (*WORKER, "disks", 0), "type", "PERSISTANT", "PERSISTANT"),
    ],
)
def test_a_typo_is_caught(name, path, key, value, named):
    config = load(name)
    reduce(lambda part, step: part[step], path, config)[key] = value
    with pytest.raises(Exception, match=named):
        check(config)


@pytest.mark.parametrize("script", ["env.sh", "setup.sh", "start.sh"])
def test_the_scripts_parse(script):
    subprocess.run(["bash", "-n", ROOT / "cluster" / script], check=True)


def test_ray_knows_every_setting():
    """Ray ignores a variable whose name it does not know."""
    names = set(re.findall(r"(\w+)=", (ROOT / "cluster/env.sh").read_text())) - {"PATH"}
    readers = [RAY / "core/src/ray/raylet/raylet", RAY / "autoscaler/_private/constants.py"]
    text = b"".join(path.read_bytes() for path in [*readers, *RAY.glob("_common/usage/*.py")])
    assert names
    assert [name for name in names if name.removeprefix("RAY_").encode() not in text] == []


def test_the_pinned_ray_is_one_that_the_package_accepts():
    (pin,) = re.findall(r"^ray\S*==(\S+)", (ROOT / "cluster/requirements.txt").read_text(), re.MULTILINE)
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert pin in next(need for need in needs if need.name == "ray").specifier
