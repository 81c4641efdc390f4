import os
import signal
import subprocess
import threading
from http.server import ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from page import Page
from support import COORD, run, wait_for_message


@pytest.fixture
def start(tmp_path):
    """Starts a program in the test's folder, with its output in NAME.log, and kills it afterwards."""
    started = []

    def start(name, *line, **variables):
        with (tmp_path / f"{name}.log").open("w") as log:
            options = {"cwd": tmp_path, "env": os.environ | variables, "stdout": log, "stderr": log}
            started.append(subprocess.Popen(line, start_new_session=True, **options))
        return started[-1]

    yield start
    for process in reversed(started):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def cluster(start, tmp_path):
    def cluster(agents, *serve_options, **variables):
        variables |= {"COORD_LOG_FORMAT": "json"}
        ports = [f"--{option}=127.0.0.1:0" for option in ("listen", "http", "health")]
        start("server", COORD, "serve", "--data-dir=server", *ports, *serve_options, **variables)
        log = tmp_path / "server.log"
        site, token = (
            wait_for_message(log, "is also at "),
            (tmp_path / "server/admin.token").read_text().strip(),
        )
        for number, (name, *options) in enumerate(agents):
            line = [f"--name={name}", f"--data-dir={number}", "--token-file=server/agent.token", *options]
            start(str(number), COORD, "agent", "--device=cpu", "--threads=1", *line, **variables)
            wait_for_message(tmp_path / f"{number}.log", "connected to ")

        def coord(*line, token=token):
            return run(COORD, *line, cwd=tmp_path, COORD_TOKEN=token, **variables)

        return SimpleNamespace(
            coord=coord,
            site=site,
            token=token,
            address=wait_for_message(log, "listening on "),
            probes=wait_for_message(log, "probes on "),
        )

    return cluster


@pytest.fixture
def serve():
    """Serves HTTP with a handler until the test ends, and returns the URL."""
    servers = []

    def serve(handler):
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def page(tmp_path):
    page = Page(tmp_path)
    yield page
    print(page.text())
    page.browser.quit()
