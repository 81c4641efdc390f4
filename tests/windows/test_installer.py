"""install.ps1 under PowerShell for Linux. What it does to Windows' PATH and Startup folder is not run."""

import os
import subprocess
import zipfile

from programs import REPOSITORY
from wine import CACHE

POWERSHELL = CACHE / "powershell"


def powershell(command):
    variables = {"PATH": f"{POWERSHELL}/bin:{os.environ['PATH']}", "DOTNET_ROOT": f"{POWERSHELL}/lib/dotnet"}
    variables |= {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1", "POWERSHELL_TELEMETRY_OPTOUT": "1"}
    line = ["pwsh", "-NoProfile", "-Command", f"try {{ {command} }} catch {{ Write-Host $_; exit 1 }}"]
    done = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_installer_unpacks_its_own_release_and_refuses_a_damaged_one(tmp_path):
    (release := tmp_path / "release").mkdir()
    (release / "coord-9.9.9-linux-x86_64.tar.gz").touch()
    with zipfile.ZipFile(package := release / "coord-9.9.9-windows-x86_64.zip", "w") as archive:
        for name in ("coord.exe", "docs/windows.md"):
            archive.writestr(name, "new")
    subprocess.run([REPOSITORY / "deploy/release/pack.sh", release, "9.9.9", release, "coord"], check=True)
    folder, whole = tmp_path / "Zoë [1]" / "Programs/coord", package.read_bytes()
    piped = f"$env:LOCALAPPDATA = '{tmp_path}/Zoë [1]'; Get-Content -Raw {release}/install.ps1 | iex"

    package.write_bytes(whole + b"!")
    status, said = powershell(piped)
    assert status == 1 and "does not match its checksum" in said and not folder.exists(), said
    package.write_bytes(whole)
    for command in (piped, f"& {release}/install.ps1 -Folder '{folder}'"):
        status, said = powershell(command)
        assert status == 0 and (folder / "docs/windows.md").read_text() == "new", said
        (folder / "docs/windows.md").write_text("old")


def test_the_build_script_parses():
    script = REPOSITORY / "deploy/release/build.ps1"
    assert powershell(f"$null = [scriptblock]::Create((Get-Content -Raw {script}))") == (0, "")
