"""Checks a live cluster with third-party tools: OpenTelemetry, gRPC, Chromium, promtool and TensorBoard."""

import base64
import hashlib
import json
import re
import sys
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from support import MARKUP, REPOSITORY, demo_job, free_port, run, wait_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# A job's name cannot have angle brackets, since it names files. An agent's and a user's can.
JOB_MARKUP = "&lt;b&gt; ' onload='a"


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_sees_one_trace_through_all_four_programs(cluster, tmp_path, protocol):
    ports, tmux = {"grpc": free_port(), "http": free_port()}, ["tmux", "-S", str(tmp_path / "tmux")]
    receiver = (
        f"otel-tui --host 127.0.0.1 --disable-internal-metrics --grpc {ports['grpc']} --http {ports['http']}"
    )
    run(*tmux, "new-session", "-d", "-x", "220", "-y", "120", receiver)
    try:
        endpoint = f"http://127.0.0.1:{ports[protocol.split('/')[0]]}"
        live = cluster(
            [["rig"]],
            OTEL_EXPORTER_OTLP_ENDPOINT=endpoint,
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTEL_BSP_SCHEDULE_DELAY="100",
            NO_PROXY="*",
        )
        (tmp_path / "job.toml").write_text(demo_job().split("[train]")[0] + "[train]\nsteps = 2")
        live.coord("submit", "job.toml")

        def shows(*patterns):
            screen = run(*tmux, "capture-pane", "-p")
            return all(re.search(pattern, screen) for pattern in patterns)

        wait_for(
            "every program's spans",
            lambda: shows("coord-trainer", "coord-agent", "coord-coordinator", "submit"),
        )
        # The timeline of one trace.
        run(*tmux, "send-keys", "Enter")
        spans = ["submit", "accept", "schedule", "worker", "trainer", "compute"]
        wait_for(
            "one timeline",
            lambda: shows("Timeline", *(rf"\b{span}\b" for span in spans)),
        )
    finally:
        print(run(*tmux, "capture-pane", "-p"))
        run(*tmux, "kill-server")


def fields(message):
    """Yields the number and value of each field of a protobuf whose fields are all short byte strings."""
    while message:
        yield message[0] >> 3, message[2 : 2 + message[1]]
        message = message[2 + message[1] :]


def test_a_generated_client_submits_and_follows_a_job(cluster, tmp_path):
    live, protos = cluster([["rig"]]), REPOSITORY / "proto"
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python")]
    run(sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", *outputs, *protos.glob("coord/v1/*.proto"))
    sys.path.append(str(tmp_path))
    from coord.v1 import blobs_pb2, blobs_pb2_grpc, jobs_pb2, jobs_pb2_grpc

    token = dict(fields(base64.urlsafe_b64decode(live.token.removeprefix("coord1_") + "==")[:-4]))
    shown = run("openssl", "s_client", "-showcerts", "-connect", live.address, input="")
    authority = re.findall("-----BEGIN CERTIFICATE-----(.*?)-----END", shown, re.S)[1]
    assert hashlib.sha256(base64.b64decode(authority)).digest() == token[2]
    trust = grpc.ssl_channel_credentials(
        f"-----BEGIN CERTIFICATE-----{authority}-----END CERTIFICATE-----\n".encode()
    )
    credentials = grpc.composite_channel_credentials(
        trust, grpc.access_token_call_credentials(token[3].decode())
    )
    channel = grpc.secure_channel(
        live.address, credentials, [("grpc.ssl_target_name_override", "coordinator.coord.internal")]
    )

    def put(data):
        blob = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
        blobs_pb2_grpc.BlobsStub(channel).Put(iter([blobs_pb2.PutRequest(blob=blob, data=data)]))
        return blob

    model, image = REPOSITORY / "tests/fixtures/shapes-sd", REPOSITORY / "docs/examples/demo/images/00.png"
    manifest = {
        "format": 1,
        "name": "from-python",
        "model": {
            "name": "shapes",
            "files": {str(path.relative_to(model)): put(path.read_bytes()) for path in model.glob("*/*")},
        },
        "pictures": [
            {"name": "a.png", "file": put(image.read_bytes()), "caption": "a circle", "size": [64, 64]}
        ],
        "settings": {"train": {"steps": 5}},
    }
    jobs = jobs_pb2_grpc.JobsStub(channel)
    job = jobs.Submit(jobs_pb2.SubmitRequest(manifest=put(json.dumps(manifest).encode())))
    *_, last = jobs.WatchJob(jobs_pb2.JobRequest(job=job.id))
    assert (last.state, last.step, last.files[0].path) == (
        jobs_pb2.JOB_STATE_SUCCEEDED,
        5,
        "from-python.safetensors",
    )

    assert "coord.v1.Jobs" in ProtoReflectionDescriptorDatabase(channel).get_services()
    for way in (channel, grpc.insecure_channel(live.probes)):
        assert (
            health_pb2_grpc.HealthStub(way).Check(health_pb2.HealthCheckRequest()).status
            == health_pb2.HealthCheckResponse.SERVING
        )


def test_the_dashboard_the_metrics_and_tensorboard_show_a_job(cluster, page, tmp_path):
    live = cluster([["studio", "--memory=4GiB", "--duty=80%"], ["laptop", "--memory=2GiB", "--duty=40%"]])
    user = live.coord("token", "create", "studio").strip()
    job = (
        demo_job()
        .replace("guidance = 3", "guidance = 3\nsteps = 12\nevery = 40")
        .replace("steps = 400", "steps = 320")
    )
    job = (
        re.sub(r'.* on (gray|black)",\n', "", job)
        + f"[output]\nevery = 80\n[validation]\nimages = '{REPOSITORY}/docs/examples/demo/images'\n"
    )
    (tmp_path / "job.toml").write_text(job)
    (tmp_path / "odd.toml").write_text(
        job.replace("sks-circle", JOB_MARKUP).replace("workers = 2", "workers = 3")
    )
    live.coord("submit", "job.toml", "--detach", token=user)
    live.coord("submit", "odd.toml", "--detach", token=live.coord("token", "create", MARKUP).strip())

    page.browser.get(f"https://{live.address}/")
    assert "studio" not in page.text()
    page.screenshot("sign-in")
    page.find("#token").send_keys(user + "\n")
    page.shows("running", " left", JOB_MARKUP, MARKUP, "it asks for 3 workers")
    assert page.count("img") == 0 and page.browser.title == "coord"

    scrape = urllib.request.Request(f"{live.site}/metrics", headers={"Authorization": f"Bearer {live.token}"})
    metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(scrape).read().decode()
    run("promtool", "check", "metrics", input=metrics)
    assert 'coord_jobs{state="running"} 1' in metrics and re.search(
        r'coord_job_planned_steps\{.*"sks-circle".*\} 320', metrics
    )

    page.press("sks-circle")
    wait_for("samples of seven steps", lambda: page.count(".samples img", "it.naturalWidth == 64") >= 14)
    assert page.count("path.smooth") == 1 and page.count(".worker") == 2 and page.count("a[download]") >= 2
    page.screenshot("job")
    page.shows("succeeded")
    page.assert_is_sound(401)
    live.coord("token", "revoke", "studio")
    page.shows("Paste your token")

    live.coord("fetch", "sks-circle")
    results = tmp_path / "out/sks-circle"
    events = EventAccumulator(str(results / "tensorboard"), {"images": 0}).Reload()
    report = json.loads((results / "report.json").read_text())
    assert [event.value for event in events.Scalars("loss/training")] == pytest.approx(report["loss"])
    assert [event.step for event in events.Scalars("loss/held_out")] == [0, 80, 160, 240, 320]
    assert [(image.step, image.width) for image in events.Images("samples/01")] == [
        (step, 64) for step in range(0, 321, 40)
    ]
