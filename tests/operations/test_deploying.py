"""The tarball, the images, Compose and the chart. No image is pulled."""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import COORD, REPOSITORY, demo_job, free_port, run, wait_for, wait_for_message

DIST = Path(os.environ["COORD_TEST_DIST"])
BASE = "coord-test/base"


def succeeds(*line):
    return subprocess.run(line, capture_output=True).returncode == 0


def test_the_unpacked_tarball_trains_the_demo(tmp_path):
    run("tar", "xf", f"{DIST}.tar.gz", "--strip-components=1", cwd=tmp_path)
    run("bin/coord", "setup", cwd=tmp_path)
    run("bin/coord", "run", "docs/examples/demo/job.toml", "--device=cpu", "--device=cpu", cwd=tmp_path)
    assert (tmp_path / "out/sks-circle/sks-circle.safetensors").exists()
    run("bash", "-n", "share/bash-completion/completions/coord", cwd=tmp_path)


@pytest.fixture
def images(tmp_path):
    if not succeeds("docker", "image", "inspect", BASE):
        root = tmp_path / "root"
        run("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", root)
        # Trusts this machine's certificate authorities, which it may need to reach the package indexes.
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "usr/local/share/ca-certificates/host.crt")
        run("sh", "-ec", f"chroot {root} update-ca-certificates; tar c -C {root} . | docker import - {BASE}")
    which = os.environ.get("COORD_TEST_IMAGES", "coordinator agent-cpu")
    run(
        "make",
        "-o",
        "dist",
        "images",
        f"IMAGES={which}",
        f"BASE={BASE}",
        "REPOSITORY=coord-test",
        "DOCKER_OPTIONS=--network=host",
        cwd=REPOSITORY,
    )


def test_a_compose_cluster_finishes_a_job_although_an_agent_is_killed(images, tmp_path):
    program = ["docker", "compose"] if succeeds("docker", "compose", "version") else ["docker-compose"]
    address, options = (
        f"127.0.0.1:{free_port()}",
        ["-f", REPOSITORY / "deploy/compose.yaml", "-p", f"coord{os.getpid()}", "--profile", "cpu"],
    )

    def compose(*line):
        return run(
            *program, *options, *line, COORD_IMAGES="coord-test", COORD_PORT=address, COORD_ADDRESS=address
        )

    try:
        compose("up", "-d", "--scale", "cpu=2")
        token = compose(
            "exec", "-T", "coordinator", "sh", "-c", "until cat ~/admin.token; do sleep 0.2; done"
        )

        def coord(*line):
            return run(COORD, *line, "--server", address, cwd=tmp_path, COORD_TOKEN=token)

        def status():
            return json.loads(coord("status", "sks-circle", "--json"))

        (tmp_path / "job.toml").write_text(demo_job())
        coord("submit", "job.toml", "--detach")
        wait_for("steps", lambda: status()["step"] >= 20)
        run("docker", "kill", compose("ps", "-q", "cpu").split()[0])
        wait_for("the end", lambda: status()["state"] not in ("running", "queued"))
        assert status()["state"] == "succeeded"
        assert "its agent disconnected" in coord("logs", "sks-circle")
        assert compose("exec", "-T", "coordinator", "id", "-u").strip() == "7460"
    finally:
        compose("down", "--volumes", "--timeout", "1")


@pytest.fixture
def kubectl(start, tmp_path, monkeypatch):
    """kubectl for a real API server, which enforces RBAC and the `restricted` Pod Security Standard."""
    etcd, peer, port = free_port(), free_port(), free_port()
    url = f"http://127.0.0.1:{etcd}"
    start(
        "etcd",
        "etcd",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    )
    run("openssl", "genrsa", "-out", "accounts.key", "2048", cwd=tmp_path)
    (tmp_path / "users.csv").write_text("test,test,test,system:masters\n")
    options = f"""--etcd-servers={url} --bind-address=127.0.0.1 --advertise-address=192.0.2.1
        --secure-port={port} --cert-dir=. --token-auth-file=users.csv --authorization-mode=RBAC
        --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=test
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key"""
    start("apiserver", "kube-apiserver", *options.split())
    config = {
        "clusters": [
            {
                "name": "c",
                "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"},
            }
        ],
        "users": [{"name": "u", "user": {"token": "test"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "studio"}}],
        "current-context": "c",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    for name, value in {
        "KUBECONFIG": tmp_path / "kubeconfig",
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": port,
    }.items():
        monkeypatch.setenv(name, str(value))
    wait_for("the API server", lambda: succeeds("kubectl", "get", "--raw", "/readyz"))
    run("kubectl", "create", "namespace", "studio")
    run("kubectl", "label", "namespace", "studio", "pod-security.kubernetes.io/enforce=restricted")
    run("kubectl", "create", "serviceaccount", "default")
    return lambda *line, **more: run("kubectl", *line, **more)


def helm(release, *values):
    run(
        "helm",
        "upgrade",
        "--install",
        release,
        REPOSITORY / "deploy/helm/coord",
        *(f"--set={value}" for value in values),
    )


def test_the_chart_installs_in_each_mode_and_its_coordinator_fills_the_secrets(kubectl, start, tmp_path):
    helm("one")
    helm(
        "open",
        "external.type=NodePort",
        "external.nodePort=30460",
        "external.address=rig.example:30460",
        "agents.amd.replicas=2",
        "agents.cpu.replicas=1",
    )
    several = [
        "coordinator.replicas=3",
        "etcd.urls={https://a:2379,https://b:2379}",
        "etcd.tlsSecret=etcd",
        "blobs.url=s3://b/p",
        "blobs.secret=s3",
    ]
    helm("several", *several, "external.type=LoadBalancer", "env.COORD_LOG_FORMAT=json")
    renting = ["renting.limit=1.5", "renting.secret=keys", "renting.users={ann,bob}", "blobs.secret=s3"]
    helm("scaled", "autoscaling.mode=hpa", "agents.nvidia.maxReplicas=8", *renting)
    scaler = json.loads(kubectl("get", "hpa", "scaled-agent-nvidia", "-o", "json"))["spec"]
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (1, 8)
    kubectl("get", "deployment", scaler["scaleTargetRef"]["name"])
    workloads = json.loads(kubectl("get", "statefulsets,deployments", "-o", "json"))["items"]
    assert len(workloads) == 10
    for workload in workloads:
        spec = workload["spec"]["template"]["spec"]
        requests = spec["containers"][0]["resources"]["requests"]
        assert {"cpu", "memory"} <= set(requests)
        assert ("ephemeral-storage" in requests) != ("volumeClaimTemplates" in workload["spec"])
        spec["volumes"] += [{"name": "data", "emptyDir": {}}] * ("volumeClaimTemplates" in workload["spec"])
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(pod))
        # coord parses every option that comes before --help.
        run(COORD, *spec["containers"][0]["args"], "--help")

    (account := tmp_path / "account").mkdir()
    (account / "token").write_text(kubectl("create", "token", "one-coordinator"))
    (account / "namespace").write_text("studio")
    shutil.copy(tmp_path / "apiserver.crt", account / "ca.crt")
    pod = {"COORD_SERVICE_ACCOUNT": str(account), "COORD_LOG_FORMAT": "json"}
    start("one", COORD, "serve", "--listen=127.0.0.1:0", "--data-dir=one", "--kubernetes-secrets=one", **pod)
    wait_for_message(tmp_path / "one.log", "listening on ")
    helm("one", "agents.nvidia.replicas=2")
    for role in ("admin", "agent"):
        kept = base64.b64decode(
            kubectl("get", "secret", f"one-{role}", "-o", "jsonpath={.data.token}")
        ).decode()
        assert kept == (tmp_path / f"one/{role}.token").read_text().strip()
    intruder = start(
        "other",
        COORD,
        "serve",
        "--listen=127.0.0.1:0",
        "--data-dir=other",
        "--kubernetes-secrets=open",
        **pod,
    )
    assert intruder.wait() == 1 and "403" in (tmp_path / "other.log").read_text()
