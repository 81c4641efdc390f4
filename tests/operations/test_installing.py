"""A release's files, and its install script. The tarball here has only `coord`."""

import os
import platform
import subprocess
import tarfile
from functools import partial
from http.server import SimpleHTTPRequestHandler

from support import COORD, REPOSITORY, run


def test_the_script_installs_from_its_own_release_and_refuses_a_damaged_one(serve, tmp_path):
    version, prefix = run(COORD, "--version").split()[1], tmp_path / "my programs"
    (release := tmp_path / "release").mkdir()
    tarball = release / f"coord-{version}-linux-{platform.machine()}.tar.gz"
    with tarfile.open(tarball, "w:gz", compresslevel=1) as archive:
        archive.add(COORD, "coord/bin/coord")
        for name in ("README.md", "share/completions"):
            archive.add(REPOSITORY / "README.md", f"coord/{name}")
    url = serve(partial(SimpleHTTPRequestHandler, directory=release))
    places = [f"RELEASE={release}", f"RELEASE_URL={url}", "REPOSITORY=registry.example/coord"]
    run("make", "release-files", *places, cwd=REPOSITORY)
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=release).count("OK") == len(os.listdir(release)) - 1
    chart = run("helm", "template", release / f"coord-{version}.tgz")
    assert f"image: registry.example/coord/agent-cuda:{version}" in chart

    def install(*options, script=release / "install.sh"):
        line = ["sh", "-s", "--", "--prefix", prefix, *options]
        variables = os.environ | {"NO_PROXY": "*", "no_proxy": "*"}
        done = subprocess.run(line, input=script.read_text(), env=variables, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    whole = tarball.read_bytes()
    tarball.write_bytes(whole[:-1])
    for (status, said), words in (
        (install(), "does not match its checksum"),
        (install(f"--from={url}/none"), "cannot get"),
        (install("--from"), "the options are"),
        (install(script=REPOSITORY / "deploy/release/install.sh"), "belongs to no release"),
    ):
        assert status == 1 and words in said and not prefix.exists(), said
    tarball.write_bytes(whole)
    for options in ([], ["--from", release]):
        status, said = install(*options)
        assert status == 0 and f"coord {version} is in {prefix}/bin" in said, said
    assert (prefix / "share/doc/coord/README.md").exists()


def test_a_program_that_needs_a_newer_glibc_is_refused():
    check = REPOSITORY / "deploy/release/check-glibc.sh"
    statuses = [subprocess.run([check, limit, COORD]).returncode for limit in ("2.9", "2.999")]
    assert statuses == [1, 0]
