"""coord.exe, cross-built with mingw and run under Wine."""

import json
import os
import pty
import shutil
import signal
import stat
import subprocess
import urllib.request
import zipfile

import pytest
import wine
from programs import ON_CPU, PHOTOS, REPOSITORY, disagreement, wait_for, write_job

RUNTIMES = "R:\\biblioth\u00e8ques"


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    wine.install(folder := tmp_path_factory.mktemp("programs"))
    wine.on_drive(folder, "r:")
    yield folder
    subprocess.run(["wineserver", "--kill"], env=os.environ | wine.VARIABLES)


@pytest.fixture(scope="session")
def libtorch(programs):
    """The builds that `coord setup` installs for a machine without cards, and for one with both vendors'."""
    index = f"--index=http://127.0.0.1:{wine.wheel_index().server_port}"
    variables = {"COORD_RUNTIMES": RUNTIMES, "DRIVER_SERIES": "32", "WINEDLLOVERRIDES": "dxgi=n,b"}
    return [
        wine.coord_exe(programs / kind, programs, **variables)("setup", index).splitlines()
        for kind in ("plain", "cards")
    ]


@pytest.fixture
def trainers(tmp_path):
    with wine.in_background(wine.Trainers(tmp_path)) as trainers:
        yield trainers
        trainers.shutdown()


@pytest.fixture
def windows(programs, trainers, tmp_path):
    """coord.exe in the test's folder, which is also drive T. `windows.cards` is on a machine with GPUs."""
    wine.on_drive(tmp_path, "t:")
    variables = {"COORD_RUNTIMES": RUNTIMES, "TRAINER_PORT": str(trainers.server_address[1])}
    coord = wine.coord_exe(programs / "plain", tmp_path, **variables)
    variables |= {"DRIVER_SERIES": "32", "WINEDLLOVERRIDES": "dxgi=n,b", "COORD_FAST_PATHS": "off"}
    coord.cards = wine.coord_exe(programs / "cards", tmp_path, **variables)
    yield coord
    coord.close()
    coord.cards.close()


def test_setup_installs_the_real_wheel_and_each_cards_build(libtorch, programs):
    folders = [
        [f"{RUNTIMES}\\2.11.0-{name}\\torch" for name in names]
        for names in (["cpu"], ["cu126", "rocm-gfx103x"])
    ]
    assert libtorch == folders
    root = programs / RUNTIMES[3:]
    assert (root / "2.11.0-cpu/torch/lib/torch_cpu.dll").stat().st_size > 200e6
    assert (root / "2.11.0-cpu/torch/lib/torch_cpu.lib").exists()
    assert not (root / "2.11.0-cpu/torch/lib/torch_python.dll").exists()
    assert os.listdir(root / "2.11.0-cu126/torch/lib") == ["torch_cuda.dll"]
    assert (root / "2.11.0-rocm-gfx103x/_rocm_sdk_libraries_gfx103X_all/bin/a.dll").exists()


def test_init_import_and_plan_take_drives_shares_and_long_non_ascii_paths(windows, tmp_path):
    write_job(tmp_path, "unused", "")
    deep = "/".join(["a folder with a long name, été"] * 10)
    shutil.copytree(tmp_path / PHOTOS, tmp_path / deep / "dog")
    wine.on_drive(tmp_path, "unc/nas")
    for number, folder in enumerate(
        [f"T:\\{PHOTOS}", f'.\\{PHOTOS}"', f"T:/{deep}/dog", f"\\\\nas\\{PHOTOS}\\"]
    ):
        windows("init", folder, "--base=T:\\model", f"--out={number}.toml")
        plan = json.loads(windows("plan", f"T:\\{number}.toml", "--card=8GiB", "--json"))
        assert (plan["pictures"], plan["obstacle"]) == (len(os.listdir(tmp_path / PHOTOS)), None)

    shutil.copytree(tmp_path / PHOTOS, tmp_path / "données/10_sks circle")
    kohya = {"pretrained_model_name_or_path": "T:\\model", "train_data_dir": "T:\\données", "network_dim": 4}
    (tmp_path / "kohya.json").write_text(
        json.dumps(kohya | {"max_resolution": "64,64", "LoRA_type": "Standard"})
    )
    windows("import", "T:\\kohya.json", "--out=kohya.toml")
    assert json.loads(windows("plan", "kohya.toml", "--card=8GiB", "--json"))["folders"][0]["repeats"] == 10
    assert "Windows allows no file named `nul`" in windows("plan", "0.toml", "--set=name=nul", status=2)


def test_one_dataset_gives_one_manifest_on_both_systems(windows, native, tmp_path):
    write_job(
        tmp_path, "job", "steps = 2\n[[data]]\nimages = 'photos.zip'\nsubfolders = true\nprompt = 'a shape'"
    )
    (tmp_path / PHOTOS / "00.txt").write_bytes("\ufeffun café\r\n".encode())
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for number, name in enumerate(["aux", "what?", "B", "a", "dots./é", "con/nul"]):
            archive.write(tmp_path / PHOTOS / f"0{number}.png", f"{name}.png")
            archive.writestr(f"{name}.txt", f"the caption of {name}")
    _, admin = native.serve()
    for coord in (native, windows):
        coord("submit", "job.toml", "--detach", admin)
    (manifest,) = [
        blob.read_bytes()
        for blob in (tmp_path / "server/blobs").iterdir()
        if b'"pictures"' in blob.read_bytes()
    ]
    assert b"the caption of what?" in manifest and b"con/nul.png" in manifest


def test_a_windows_coordinator_and_client_finish_a_job_with_a_linux_agent(windows, native, tmp_path):
    server, admin = windows.serve()
    # Wine turns an access list into Unix permissions.
    files = [tmp_path / "server" / name for name in ("admin.token", "coord.redb", "blobs")]
    assert [bool(file.stat().st_mode & stat.S_IROTH) for file in files] == [False, False, True]
    native.agent("linux", *ON_CPU)
    write_job(
        tmp_path,
        "job",
        'steps = 8\n[samples]\nprompts = ["a sks circle"]\nsteps = 2\n[checkpoint]\nevery = 2',
    )
    out = "/".join(["résultats with a long name"] * 11)
    windows("submit", "job.toml", f"--out=T:/{out}", admin)
    native("run", "job.toml", *ON_CPU)
    assert disagreement(tmp_path / out / "job.safetensors", tmp_path / "out/job/job.safetensors") < 1e-3

    windows("sample", "job.toml", "out\\job\\*.safetensors", "--out=again", admin)
    assert list((tmp_path / "again").rglob("*.png"))

    windows("login", admin)
    for line in (
        ["fetch", "job", f"--out=T:/{out}"],
        ["jobs"],
        ["agents"],
        ["logs", "job"],
        ["rentals"],
        ["token", "list"],
    ):
        windows(*line)
    windows("rm", "job")
    windows("logout")
    server.send_signal(signal.SIGINT)
    assert server.wait(timeout=60) == 0
    windows.serve()
    assert [job["steps"] for job in json.loads(windows("jobs", "--json", admin))] == [0]


def test_the_pages_keep_an_upload_whose_name_windows_forbids(windows, tmp_path):
    server = windows.daemon(
        "is also at", "serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--data-dir=server"
    )
    site = server.errors().split("is also at ")[1].split()[0]
    token = (tmp_path / "server/admin.token").read_text().strip()

    def call(path, method="GET", data=None):
        request = urllib.request.Request(
            f"{site}/api/{path}", data, {"Authorization": f"Bearer {token}"}, method=method
        )
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))

    image = (REPOSITORY / "docs/examples/demo/images/00.png").read_bytes()
    call(f"draft/uploads/1/{len(image)}/0/aux/what%3F.png", "PUT", image)
    assert [image["path"] for image in call("draft")["images"]] == ["aux/what?.png"]


def test_run_trains_from_hard_links_and_leaves_the_users_files_alone(windows, libtorch, trainers, tmp_path):
    write_job(tmp_path, "job", "steps = 2")
    weights = tmp_path / "model/unet/diffusion_pytorch_model.safetensors"
    changed = weights.stat().st_mtime_ns
    for options in ([], ["--set=train.steps=4"], ["--fresh"]):
        windows("run", "job.toml", *ON_CPU, *options)
    assert (weights.stat().st_nlink, weights.stat().st_mtime_ns) == (2, changed)
    assert (tmp_path / "out/job/job.safetensors").exists()
    assert {variables["FINDS_LIBTORCH"] for _, variables in trainers.calls} == {"yes"}


def test_doctor_finds_both_vendors_cards_and_names_what_is_missing(windows, libtorch):
    report = json.loads(windows.cards("doctor", "--json", status=1).rsplit("}", 1)[0] + "}")
    found = {device["device"]: (device["model"], device.get("usable_bytes")) for device in report["devices"]}
    assert found["amd:0"] == ("AMD Radeon RX 6800 XT", 12 << 30) and found["nvidia:0"][0] == "Tesla T4"
    assert report["notes"] == ["amd:1 is integrated; test it with `--device amd:1`"]
    for variables, words in (
        ({"DRIVER_SERIES": "31"}, "31.0.21025.7, is too old for ROCm; install the newest Adrenalin"),
        ({"WINEDLLOVERRIDES": "dxgi=n;msvcp140="}, "(no msvcp140.dll); install https://aka.ms/"),
        ({"TRAINER_EXIT": "C0000135"}, "a DLL is missing"),
        ({"TRAINER_EXIT": "C0000005"}, "crashed (exception 0xc0000005)"),
    ):
        assert words in windows.cards("doctor", "--device=amd:0", status=1, **variables)


def test_a_windows_agent_shares_a_job_with_linux_and_its_trainer_never_outlives_it(
    windows, native, libtorch, trainers, tmp_path
):
    _, admin = native.serve()
    native.agent("linux", *ON_CPU, "--duty=30%")
    write_job(tmp_path, "job", "steps = 100000\n[cluster]\nworkers = 2")
    native("submit", "job.toml", "--detach", admin)

    def logs():
        return native("logs", "job", admin)

    def is_working():
        return any(
            worker["name"] == "windows" and worker["share"] for worker in native.status("job")["workers"]
        )

    def start_agent():
        wait_for("the last agent to leave", lambda: not is_working())
        agent = windows.cards.agent("windows", "--device=amd:0", "--duty=30%")
        wait_for("its share", is_working)
        return agent

    agent = start_agent()
    arguments, variables = trainers.calls[-1]
    assert [word.split("\\")[-1] for word in arguments if word.endswith(".dll")] == [
        "amd_comgr0713.dll",
        "amdhip64_7.dll",
    ]
    assert variables["HIP_VISIBLE_DEVICES"] == "1"
    assert 0.6 < float(variables["PYTORCH_ALLOC_CONF"].removeprefix("per_process_memory_fraction:")) < 0.75

    trainers.running[0].send_signal(signal.SIGSTOP)
    wait_for("the agent to notice", lambda: "the trainer froze" in logs())
    trainers.running[0].kill()
    agent.kill()

    agent = start_agent()
    agent.kill()
    wait_for("the job object to end the trainer", lambda: not trainers.running)
    agent = start_agent()
    agent.send_signal(signal.SIGINT)
    assert agent.wait(timeout=60) == 0 and logs().count("its agent is being drained") == 1
    agent = start_agent()
    wine.wine("wineboot", "--end-session")
    assert agent.wait(timeout=60) == 0 and logs().count("its agent is being drained") == 2

    native("pause", "job", admin)
    steps = native.status("job")["step"] + 1
    native("resume", "job", f"--steps={steps}", admin)
    wait_for("the end", lambda: native.status("job")["state"] == "succeeded")
    native("fetch", "job", admin)
    write_job(tmp_path, "calm", f"steps = {steps}")
    native("run", "calm.toml", *ON_CPU)
    assert disagreement(*(tmp_path / f"out/{name}/{name}.safetensors" for name in ("job", "calm"))) < 1e-3


def test_alone_in_its_console_it_starts_the_ui_and_keeps_an_error_on_the_screen(windows):
    terminal, own = pty.openpty()
    variables = windows.variables | {"COORD_RUNTIMES": "T:\\none", "COORD_WHEEL_INDEX": "not a URL"}
    process = subprocess.Popen(windows.line, env=variables, stdin=own, stdout=own, stderr=own)
    os.set_blocking(terminal, False)
    with open(terminal, "r+b", buffering=0) as screen:
        shown = bytearray()
        wait_for(
            "the prompt", lambda: shown.extend(screen.read() or b"") or b"Enter" in shown or process.poll()
        )
        assert b"index" in shown and process.poll() is None, shown
        screen.write(b"\r")
        assert process.wait(timeout=60) == 1
    os.close(own)
