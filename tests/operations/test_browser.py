"""Uses coord from Chromium alone. Every button is reached by keyboard, and every page must fit a phone."""

import json
import shutil
import time

import pytest
from mocks import HubAndVisionModel, RunPod
from PIL import Image
from selenium.webdriver import Keys
from support import COORD, MARKUP, REPOSITORY, demo_job, run, wait_for

IMAGES = REPOSITORY / "docs/examples/demo/images"
ON_CPU = ["--device=cpu", "--threads=1"]


@pytest.fixture
def mock_url(serve):
    return serve(HubAndVisionModel)


def tensors(path):
    """A safetensors file without its metadata, which has the time of training."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]) | {"__metadata__": None}, data[end:]


def short_job(steps):
    return demo_job().split("[train]")[0] + f"[train]\nsteps = {steps}\nbatch = 2\n"


def test_dropped_photos_become_the_lora_that_the_command_line_trains(start, page, mock_url, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for name in ("00", "01", "02"):
        shutil.copy(IMAGES / f"{name}.png", photos)
    Image.open(IMAGES / "03.png").resize((192, 128)).save(photos / "03 wide.jpg")
    (photos / "00.txt").write_text("a sks circle from a file\r\n")
    (tmp_path / "broken.jpg").write_bytes((photos / "03 wide.jpg").read_bytes()[:700])

    # The browser that `coord ui` starts only notes the address.
    opener = tmp_path / "opener"
    opener.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/part && mv {tmp_path}/part {tmp_path}/opened\n')
    opener.chmod(0o755)
    variables = {"HF_ENDPOINT": mock_url, "HF_HUB_OFFLINE": "", "NO_PROXY": "*", "BROWSER": str(opener)}
    options = ["--http=127.0.0.1:0", "--listen=127.0.0.1:0", "--data-dir=ui", f"--caption-url={mock_url}"]
    start("ui", COORD, "ui", *options, *ON_CPU, HF_HOME=str(tmp_path / "ui-hub"), **variables)
    wait_for("the browser", (tmp_path / "opened").exists)
    link = (tmp_path / "opened").read_text().strip()
    assert link.startswith("http://127.0.0.1:")
    page.browser.get(link)
    page.shows("There are no jobs yet")
    page.press("New job")
    page.shows("choose a model")
    page.screenshot("new-job-empty")

    page.drop(photos, tmp_path / "broken.jpg")
    wait_for("the crops", lambda: page.count(".image img", "it.naturalWidth") == 4)
    page.fill("[id='key-model.base']", "acme/shapes" + Keys.TAB)
    page.fill("[id='key-lora.rank']", "0")
    wait_for("the rank's error", lambda: "1024" in page.find("[id='field-lora.rank']").text)
    assert "broken.jpg" in page.find("[id='image-broken.jpg'] .problem").text
    page.screenshot("new-job-problems")
    page.press("Remove broken.jpg")

    caption = "[aria-label='Caption of photos/01.png']"
    page.fill("[id='key-lora.rank']", "4")
    page.fill("#key-name", "circle")
    page.fill("#find-key", "seed")
    page.fill("[id='key-train.seed']", "7")
    page.fill("[id='key-train.steps']", "8")
    page.fill(caption, MARKUP)
    page.browser.refresh()
    assert (page.value(caption), page.value("[id='key-train.steps']")) == (MARKUP, "8")
    page.press("Generate captions")
    page.fill("[name=trigger]", "sks")
    page.screenshot("captions")
    page.press("Generate")
    wait_for("the captions", lambda: page.count(".image textarea", "it.value == 'sks, a blue circle'") == 2)
    page.shows("Training time", "Cost", "iB of ")
    page.screenshot("new-job")
    page.assert_is_sound()
    page.press("Start")
    page.shows("succeeded")
    page.press("circle.safetensors")
    wait_for("the download", (page.downloads / "circle.safetensors").exists)
    page.assert_is_sound()

    for name, text in (("01", MARKUP), ("02", "sks, a blue circle"), ("03 wide", "sks, a blue circle")):
        (photos / f"{name}.txt").write_text(text)
    keys = ["name=circle", "lora.rank=4", "train.seed=7", "train.steps=8"]
    for line in (
        ["init", "photos", "--base=acme/shapes"],
        ["run", "job.toml", *ON_CPU, *(f"--set={key}" for key in keys)],
    ):
        run(COORD, *line, cwd=tmp_path, HF_HOME=str(tmp_path / "hub"), **variables)
    assert tensors(page.downloads / "circle.safetensors") == tensors(
        tmp_path / "out/circle/circle.safetensors"
    )

    page.press("Sign out")
    page.shows("Paste your token")
    page.browser.get(link)
    page.shows("Paste your token")
    page.browser.get(run(COORD, "ui", "--no-browser", *options, cwd=tmp_path).strip())
    page.shows("circle", "succeeded")


def test_jobs_are_controlled_and_compared_on_a_machine_that_was_added(cluster, start, page, tmp_path):
    live = cluster([])
    page.sign_in(live.site, live.token)
    page.press("Machines")
    page.press("Add a machine")
    page.keys("attic", Keys.ENTER)
    token, program, *line = page.find("pre.command").text.split()
    page.screenshot("add-a-machine")
    page.press("Close")
    assert program == "coord"
    # `--setup` would install the libtorch for this machine's cards.
    line.remove("--setup")
    start(
        "attic", COORD, *line, *ON_CPU, "--data-dir=attic", f"--name={MARKUP}", **dict([token.split("=", 1)])
    )
    page.shows(MARKUP, "idle")

    (tmp_path / "job.toml").write_text(
        short_job(100000) + f"[samples]\nprompts = ['a circle', {MARKUP!r}]\nsteps = 4"
    )
    first = live.coord("submit", "job.toml", "--detach").strip()

    def status(job):
        return json.loads(live.coord("status", job, "--json"))

    wait_for("steps", lambda: status(first)["step"] > 5)
    page.shows("busy")
    page.screenshot("machines")
    page.press("sks-circle")
    page.press("Pause")
    page.shows("is paused at step")
    paused_at = status(first)["step"]
    page.press("Resume")
    wait_for("more steps", lambda: status(first)["step"] > paused_at)
    page.press("Cancel")
    page.press("Cancel the job")
    page.shows("cancelled")
    page.press("Extend")
    page.fill("[name=steps]", f"{paused_at + 5}{Keys.ENTER}")
    page.shows("succeeded", f"{paused_at + 5} / {paused_at + 5}")

    page.press("Rerun")
    page.fill("[name=name]", "faster")
    page.fill("[name=set]", "train.learning_rat=5e-3")
    page.press("Rerun")
    page.shows("did you mean learning_rate")
    page.screenshot("rerun")
    page.fill("[name=set]", "train.learning_rate=5e-3")
    page.press("Rerun")
    page.shows("faster", "succeeded", "learning_rate = 0.005")
    page.press("Jobs")
    page.find("[aria-label='Select all on this page']").send_keys(Keys.SPACE)
    page.screenshot("jobs")
    page.press("Compare")
    wait_for("the samples", lambda: page.count(".samples img", "it.naturalWidth == 64") == 4)
    assert page.count("path.smooth") == 2 and page.count("h3", f"it.textContent == {MARKUP!r}") == 1
    assert page.find(".differences tr + tr").text.split() == ["train.learning_rate", "0.005", "0.0001"]
    page.screenshot("compare")

    page.press("faster")
    page.press("Delete")
    page.press("Delete")
    page.shows("Deleted faster, which freed")
    assert [job["id"] for job in json.loads(live.coord("jobs", "--json"))] == [first]
    page.press("Machines")
    page.press("Drain")
    page.shows("drained", "can be turned off")
    page.press("Revoke attic")
    page.press("Revoke")
    page.shows("No machine is connected")
    page.assert_is_sound(400, 404)


def timed(what, action, condition):
    """The time is only printed, for docs/benchmarks.md."""
    started = time.monotonic()
    action()
    wait_for(what, condition, pause=0.01)
    print(f"{what}: {time.monotonic() - started:.2f} s")


def test_a_page_stays_small_with_2000_images_and_1000_jobs(cluster, page, tmp_path):
    live, photos = cluster([]), tmp_path / "photos"
    (tmp_path / "job.toml").write_text(short_job(1))
    for first in range(0, 1000, 250):
        seeds = ",".join(map(str, range(first, first + 250)))
        live.coord("submit", "job.toml", "--detach", f"--set=sweep.train.seed={seeds}")
    photos.mkdir()
    for number in range(2000):
        Image.new("RGB", (96, 64), (number % 256, number // 8, 90)).save(photos / f"{number:04}.png")

    page.sign_in(live.site, live.token)
    timed("1,000 jobs: opening the list", page.browser.refresh, lambda: "Page 1 of 20" in page.text())
    assert page.count("main *") < 2000
    timed("searching", lambda: page.fill("#search", "seed-777"), lambda: page.count("tr") == 2)

    page.press("New job")
    page.fill("[id='key-data.prompt']", "a colour")
    page.fill("[id='key-model.base']", page.value("[id='key-model.base-choices'] option") + Keys.TAB)
    timed(
        "2,000 images: from the drop to the first upload",
        lambda: page.drop(photos),
        lambda: "Uploading" in page.text(),
    )
    timed("uploading, across a reload", page.browser.refresh, lambda: "All (2000)" in page.text())
    timed("opening the page", page.browser.refresh, lambda: page.count("#prediction"))
    timed("searching", lambda: page.fill("#find", "1234"), lambda: page.count(".image") == 1)
    timed(
        "a caption, until it is saved and checked",
        lambda: page.fill(".image textarea", "x"),
        lambda: "caption (1999)" in page.text(),
    )
    page.fill("#find", "")
    page.shows("Page 1 of 84")
    assert (
        page.count("main *") < 2000
        and page.run("return performance.getEntriesByType('resource').length") < 150
    )
    page.screenshot("many-images")
    page.assert_is_sound()


def test_a_gpu_is_rented_from_the_page_which_shows_the_spending_and_ends_it(cluster, page, mock_url, serve):
    variables = {"HF_ENDPOINT": mock_url, "HF_HUB_OFFLINE": "", "NO_PROXY": "*"}
    provider = {"RUNPOD_API_KEY": "key", "RUNPOD_URL": serve(RunPod)}
    running = cluster([], "--rent-limit=1", "--rent-image=agent", **variables, **provider)
    page.sign_in(running.site, running.token)
    page.press("New job")
    page.drop(IMAGES / "00.png")
    page.fill("[id='key-data.prompt']", "a sks circle")
    page.fill("[id='key-model.base']", "acme/shapes" + Keys.TAB)
    page.shows("It would wait in the queue")
    page.find("#rent").send_keys(Keys.SPACE)
    page.shows("The choice: RTX 3090 on RunPod", MARKUP)
    assert page.find("#start").text == "Waiting for a spending limit"
    page.fill("#rent-hours", "0,01")
    page.shows("It cannot rent", "give it a deadline of")
    page.fill("#rent-hours", "2")
    page.fill("#rent-max-cost", "1.5" + Keys.TAB)
    page.shows("the cheapest choice that meets the deadline")
    page.screenshot("renting")
    assert RunPod.pods == []

    page.press("Rent and start")
    page.shows("Rented machines", "is starting")
    (job,) = json.loads(running.coord("jobs", "--json"))
    assert job["rent"] == {"deadline_seconds": 7200, "no_spot": False}
    page.press("Jobs")
    page.shows("an hour for rented machines")
    page.press("Machines")
    page.shows("$0.25 an hour is being spent, of at most $1.00")
    page.screenshot("rentals")
    (pod,) = wait_for("the pod", lambda: RunPod.pods)
    page.press(f"End {pod['name'].split('-', 2)[2]}")
    page.press("End the rental")
    page.shows("$0.00 an hour is being spent")
    assert RunPod.pods == []
    # A deadline is zero while "0,01" is being typed.
    page.assert_is_sound(400)
