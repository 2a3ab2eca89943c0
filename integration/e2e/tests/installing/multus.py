#!/usr/bin/env python3
"""Stands in for Multus: what it asks of a definition, how it names interfaces, and one call for each."""

import json
import os
import subprocess
import sys
from pathlib import Path

own = json.load(sys.stdin)
command, netns = os.environ["CNI_COMMAND"], os.environ.get("CNI_NETNS", "")
pod = dict(pair.split("=", 1) for pair in os.environ["CNI_ARGS"].split(";"))
saved = Path("/run", "multus-" + os.environ["CNI_CONTAINERID"])


def fail(message):
    print(json.dumps({"cniVersion": own["cniVersion"], "code": 999, "msg": message}))
    sys.exit(1)


def kubectl(*words):
    line = ["/opt/k8s/bin/kubectl", "--kubeconfig", own["kubeconfig"], "-n", pod["K8S_POD_NAMESPACE"], *words]
    return json.loads(subprocess.check_output([*line, "-o", "json"]))


def call(ifname, config):
    program, env = f"{os.environ['CNI_PATH']}/{config['type']}", os.environ | {"CNI_IFNAME": ifname}
    done = subprocess.run([program], input=json.dumps(config), env=env, text=True, capture_output=True, check=False)
    if done.returncode:
        fail(done.stdout)
    return done.stdout


if command == "DEL":
    for delegate in reversed(json.loads(saved.read_text()) if saved.exists() else []):
        call(*delegate)
    sys.exit()

default = json.loads(min(Path(own["confDir"]).iterdir()).read_text())
delegates = [(os.environ["CNI_IFNAME"], default | default["plugins"][0])]
annotations = kubectl("get", "pod", pod["K8S_POD_NAME"])["metadata"].get("annotations", {})
for item in filter(None, annotations.get("k8s.v1.cni.cncf.io/networks", "").split(",")):
    name, _, ifname = item.partition("@")
    config = kubectl("get", "network-attachment-definition", name).get("spec", {}).get("config")
    if not config:
        fail(f"no file has the network {name}")
    delegates.append((ifname or f"net{len(delegates)}", {"name": name} | json.loads(config)))
saved.write_text(json.dumps(delegates))
results = []
for ifname, config in delegates:
    show = ["nsenter", f"--net={netns}", "ip", "link", "show", ifname]
    if subprocess.run(show, capture_output=True, check=False).stdout:
        fail(f"interface name {ifname} already exists")
    results.append(call(ifname, config))
links = [json.loads(result)["interfaces"][-1] for result in results]
status = json.dumps([{"interface": link["name"], "mac": link["mac"]} for link in links])
kubectl("annotate", "--overwrite", "pod", pod["K8S_POD_NAME"], f"k8s.v1.cni.cncf.io/network-status={status}")
print(results[0])
