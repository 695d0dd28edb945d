"""Installs the chart with good values and bad ones, and asks the API server what it made."""

import json
from pathlib import Path
from typing import Any

from scripts.check_helm.control_plane import ControlPlane
from scripts.checking import CheckFailed, require

CHART = str(Path(__file__).parents[2] / "deploy" / "helm" / "llmserve")
KEY = "check-helm"
IMAGE = ("--set", "image.repository=registry.example/llmserve")

SECRETS = {"apiKeys": {"secretName": "keys"}, "tls": {"secretName": "tls"}}
EVERYTHING = SECRETS | {
    "image": {"tag": "1", "pullSecrets": ["registry"]},
    "replicas": 3,
    "cpus": 32,
    "memory": "96Gi",
    "model": "Qwen/Qwen3-8B",
    "args": ["--ttft", "2s", "--kv-tokens", 2_000_000],
    "hfToken": {"secretName": "hub"},
    "cache": {"existingClaim": "models"},
    "drainSeconds": 600,
    "service": {"type": "LoadBalancer", "port": 443, "annotations": {"example.com/a": "b"}},
    "podDisruptionBudget": {"maxUnavailable": "25%"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "volumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "volumeMounts": [{"name": "templates", "mountPath": "/templates"}],
    "podAnnotations": {"example.com/a": "b: c"},
    "podLabels": {"team": "search"},
    "nodeSelector": {"kubernetes.io/arch": "amd64"},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1},
}
_BAD_VALUES = [  # and what the refusal must name
    ({"cpus": 1.5}, "cpus"),
    ({"cpus": "500m"}, "cpus"),
    ({"cpus": 0}, "cpus"),
    ({"memory": 16}, "memory"),
    ({"resources": {"limits": {"cpu": 2}}}, "resources"),
    ({"args": ["--drain=5m"]}, "drainSeconds"),
    ({"args": ["--ttft 2s"]}, "several words"),
    ({"model": "a/b", "plan": "format: 1"}, "either plan or model"),
]
# A stand-in that takes any fields, where a cluster has the Prometheus Operator's definition.
_SERVICE_MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


def prepare(plane: ControlPlane) -> None:
    """Two namespaces, each named for the Pod Security Standard that it enforces."""
    plane.create(_SERVICE_MONITORS)
    for level in ("restricted", "privileged"):
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        metadata = {"name": level, "labels": labels}
        plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        plane.run("kubectl", "-n", level, "create", "serviceaccount", "default")
    secret = ("kubectl", "-n", "restricted", "create", "secret")
    plane.run(*secret, "generic", "keys", f"--from-literal=keys={KEY}")
    plane.run(*secret, "tls", "tls", "--cert=tls.crt", "--key=tls.key")


def install(
    plane: ControlPlane, release: str, values: object, *flags: str, namespace: str = "restricted"
) -> Any:
    """Returns a pod that the API server admitted, made from the Deployment's template."""
    command = ("helm", "upgrade", "--install", release, CHART, "-n", namespace, "-f", "-")
    plane.run(*command, *IMAGE, *flags, stdin=json.dumps(values))
    template = plane.get(namespace, "deployment", release)["spec"]["template"]
    metadata = template["metadata"] | {"generateName": f"{release}-", "namespace": namespace}
    pod = plane.create(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    container = pod["spec"]["containers"][0]
    qos, cpus = pod["status"]["qosClass"], container["resources"]["limits"]["cpu"]
    require(
        qos == "Guaranteed" and cpus.isdecimal(),
        f"{release}: its pod is admitted as {namespace}, and is {qos} with {cpus} CPUs",
    )
    drain = next(word for word in container["args"] if word.startswith("--drain="))
    needed_s = int(drain.removeprefix("--drain=").removesuffix("s"))
    needed_s += container["lifecycle"]["preStop"]["sleep"]["seconds"]
    grace_s = pod["spec"]["terminationGracePeriodSeconds"]
    selectors = (
        plane.get(namespace, "service", release)["spec"]["selector"],
        plane.get(namespace, "pdb", release)["spec"]["selector"]["matchLabels"],
    )
    require(
        grace_s > needed_s and all(one.items() <= metadata["labels"].items() for one in selectors),
        f"  it has {grace_s} s for a drain of {needed_s} s; its Service and budget select it",
    )
    return pod


def check_refusals(plane: ControlPlane, privileged_pod: Any) -> None:
    for values, named in _BAD_VALUES:
        command = ("helm", "install", "bad", CHART, "-n", "restricted", "-f", "-", *IMAGE)
        done = plane.attempt(*command, stdin=json.dumps(values))
        require(done.returncode and named in done.stderr, f"{json.dumps(values)} is refused")
    refusal = ""
    try:
        plane.create(privileged_pod | {"metadata": {"name": "bad", "namespace": "restricted"}})
    except CheckFailed as failure:
        refusal = str(failure)
    require("SYS_NICE" in refusal, "restricted admission is on: it refuses a pod with bindMemory")
