"""coord.exe under Wine, with stand-ins for what Wine and mingw cannot supply."""

import hashlib
import io
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from programs import NATIVE, REPOSITORY, Coord

CACHE = Path(os.environ["COORD_TEST_WINDOWS"])
HERE = Path(__file__).parent
VARIABLES = {
    "WINEPREFIX": str(CACHE / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml=",
    "LC_ALL": "C.UTF-8",
    "NO_PROXY": "*",
    "DISPLAY": "",
}


def wine(*line):
    subprocess.run(line, env=os.environ | VARIABLES, check=True, timeout=300, stdout=subprocess.DEVNULL)


def install(folder):
    """Puts coord.exe into `plain`, and into `cards` beside stand-ins for both vendors' drivers."""
    if not (CACHE / "prefix").exists():
        wine("wineboot", "--init")
        # Windows can then be made without a display.
        wine("wine", "reg", "add", r"HKCU\Software\Wine\Drivers", "/v", "Graphics", "/d", "null", "/f")
        wine("wineserver", "--wait")
    (plain := folder / "plain").mkdir()
    shutil.copy(CACHE / "target/x86_64-pc-windows-gnu/debug/coord.exe", plain)

    def compile_c(output, source, *options):
        subprocess.run(["x86_64-w64-mingw32-gcc", "-w", "-o", output, source, *options], check=True)

    compile_c(plain / "bcryptprimitives.dll", HERE / "random.c", "-shared")
    compile_c(plain / "coord-trainer.exe", HERE / "trainer.c", "-municode", "-lws2_32")
    cards = shutil.copytree(plain, folder / "cards", copy_function=os.link)
    compile_c(cards / "dxgi.dll", HERE / "dxgi.c", "-shared")
    compile_c(cards / "nvml.dll", REPOSITORY / "agent/src/discovery/nvml_stand_in.c", "-shared")


def on_drive(folder, letter):
    """Gives a folder a drive letter."""
    link = CACHE / f"prefix/dosdevices/{letter}"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(folder)


def coord_exe(programs, folder, **variables):
    return Coord(["wine", programs / "coord.exe"], folder, VARIABLES | variables)


def in_background(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def fake_wheel(name, *members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for member in (*members, f"{name}.dist-info/METADATA"):
            archive.writestr(member, f"Version: {name.split('-')[1]}\n")
    return f"{name}-py3-none-win_amd64.whl", data.getvalue()


def wheel_index():
    """A package index with PyPI's real wheel for Windows, and empty imitations of the GPU builds."""
    (real,) = (CACHE / "wheels").glob("*.whl")
    rocm = ["_rocm_sdk_core/bin/amdhip64_7.dll", "_rocm_sdk_core/bin/amd_comgr0713.dll"]
    wheels = dict(
        [
            (real.name, real.read_bytes()),
            fake_wheel("torch-2.11.0+cu126", "torch/lib/torch_cuda.dll", "torch/lib/dnnl.lib"),
            fake_wheel("torch-2.11.0+rocm7.13.0", "torch/lib/torch_hip.dll"),
            fake_wheel("rocm_sdk_core-7.13.0", *rocm),
            fake_wheel("rocm_sdk_libraries_gfx103x_all-7.13.0", "_rocm_sdk_libraries_gfx103X_all/bin/a.dll"),
        ]
    )
    links = {name: f"../{name}#sha256={hashlib.sha256(data).hexdigest()}" for name, data in wheels.items()}

    class Index(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.strip("/")
            own = [link for file, link in links.items() if file.startswith(name.replace("-", "_") + "-")]
            body = wheels.get(name) or "".join(f'<a href="{link}">' for link in own).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return in_background(ThreadingHTTPServer(("127.0.0.1", 0), Index))


class Trainers(socketserver.ThreadingTCPServer):
    """Runs the real trainer on the CPU for each stand-in that connects. `calls` has what they sent."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), None)
        self.folder, self.calls, self.running = folder, [], []

    def finish_request(self, client, _):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def texts():
            return list(iter(lambda: b"".join(iter(lambda: client.recv(1), b"\0")).decode(), ""))

        arguments, variables = texts(), dict(entry.split("=", 1) for entry in texts())
        self.calls.append((arguments, variables))
        if arguments[-1] == "list-cards":
            names = (b"AMD Radeon(TM) Graphics", b"AMD Radeon RX 6800 XT")
            return client.sendall(b"".join(bytes([0x2A, len(name)]) + name for name in names))
        mode = next(at for at, word in enumerate(arguments) if word in ("self-test", "serve"))
        line = ["--vendor=cpu", "--threads=1", *(word.replace("\\", "/") for word in arguments[mode:])]
        options = {"cwd": self.folder, "stdin": client, "stdout": client}
        self.running.append(process := subprocess.Popen([f"{NATIVE}-trainer", *line], **options))
        process.wait()
        self.running.remove(process)
