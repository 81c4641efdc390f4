"""The release workflow runs these on Windows, with the real trainer. They pass on Linux too."""

import json

from programs import ON_CPU, disagreement, wait_for, write_job


def test_the_cpu_passes_its_self_test(native):
    (device,) = json.loads(native("doctor", "--json", *ON_CPU))["devices"]
    assert device["failure"] is None and device["capability"]["runtime_bytes"] > 10e6


def test_two_workers_that_are_resumed_train_what_one_does(native, tmp_path):
    write_job(tmp_path, "one", 'steps = 12\n[samples]\nprompts = ["a sks circle"]\nsteps = 2')
    native("run", "one.toml", *ON_CPU)
    assert list((tmp_path / "out/one/samples").glob("*.png"))
    for steps in (6, 12):
        write_job(tmp_path, "two", f"steps = {steps}\n[cluster]\nworkers = 2")
        native("run", "two.toml", *ON_CPU, "--device=cpu")
    assert disagreement(*(tmp_path / f"out/{name}/{name}.safetensors" for name in ("two", "one"))) < 1e-3


def test_a_cluster_survives_a_killed_agent_and_a_pause(native, tmp_path):
    _, admin = native.serve()
    agents = [native.agent(name, *ON_CPU, "--duty=30%") for name in ("a", "b")]
    write_job(tmp_path, "job", "steps = 100000\n[cluster]\nworkers = 2")
    native("submit", "job.toml", "--detach", admin)
    wait_for("steps", lambda: native.status("job")["step"] >= 3)
    agents[0].kill()
    wait_for("the loss of a worker", lambda: "lost a/cpu" in native("logs", "job", admin))
    native("pause", "job", admin)
    steps = native.status("job")["step"] + 2
    native("resume", "job", f"--steps={steps}", admin)
    wait_for("the end", lambda: native.status("job")["state"] == "succeeded")
    native("fetch", "job", admin)
    native("rm", "job", admin)

    write_job(tmp_path, "calm", f"steps = {steps}")
    native("run", "calm.toml", *ON_CPU)
    assert disagreement(*(tmp_path / f"out/{name}/{name}.safetensors" for name in ("job", "calm"))) < 1e-3
