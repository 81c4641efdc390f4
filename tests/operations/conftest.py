import os
import signal
import subprocess

import pytest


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
