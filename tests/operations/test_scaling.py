"""Plays the autoscaler: it reads the metric that the chart names, and starts and stops agents as pods."""

import json
import re
import urllib.request

from support import COORD, REPOSITORY, demo_job, run, wait_for


def test_agents_follow_the_queue_from_none_and_back_and_leave_between_steps(cluster, start, tmp_path):
    chart = run("helm", "template", "lab", REPOSITORY / "deploy/helm/coord", "--set=agents.cpu.maxReplicas=4")
    (pool,), (metric,) = re.findall(r"--pool=\S+", chart), re.findall(r"valueLocation: '(.*)'", chart)
    running = cluster([], pool)

    def wanted():
        headers = {"Authorization": f"Bearer {running.token}"}
        request = urllib.request.Request(f"{running.site}/metrics", headers=headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return int(answer.read().decode().split(f"\n{metric} ")[1].split()[0])

    def step():
        return json.loads(running.coord("status", "sks-circle", "--json"))["step"]

    assert wanted() == 0
    job = demo_job().split("[train]")[0] + "[train]\nsteps = 100000\nbatch = 2\n[cluster]\nworkers = 2\n"
    (tmp_path / "job.toml").write_text(job)
    running.coord("submit", "job.toml", "--detach")
    wait_for("the demand", lambda: wanted() == 2)
    options = ["--device=cpu", "--threads=1", "--duty=30%", "--token-file=server/agent.token"]
    names = ["lab-agent-cpu-5d8f-a", "lab-agent-cpu-5d8f-b"]
    pods = [start(name, COORD, "agent", f"--name={name}", f"--data-dir={name}", *options) for name in names]
    wait_for("steps", lambda: step() >= 3)
    assert wanted() == 2

    for pod in pods:
        reached = step()
        pod.terminate()
        assert pod.wait() == 0 and step() >= reached
    wait_for("the job to wait again", lambda: wanted() == 2)
    log = running.coord("logs", "sks-circle")
    assert log.count("its agent is being drained") == 2 and "lost" not in log, log
    running.coord("cancel", "sks-circle")
    assert wanted() == 0
