# Builds both programs with MSVC, and packs them into out/release. It needs Rust, Visual Studio's C++ tools and PowerShell 7.4.
$ErrorActionPreference = 'Stop'
$PSNativeCommandUseErrorActionPreference = $true
Set-Location "$PSScriptRoot/../.."
$version = (Select-String -Path Cargo.toml -Pattern '^version = "(.*)"').Matches[0].Groups[1].Value
$files = 'out/windows'
$null = New-Item -ItemType Directory -Force $files, out/release

# etcd-client's build runs protoc, for which protox stands in.
cargo install --debug --locked --root out/tools --features bin protox@0.10.0
$env:PROTOC = "$PWD/out/tools/bin/protox.exe"
$env:AWS_LC_SYS_PREBUILT_NASM = '1'

# coord.exe has the C runtime in it, so that it starts on any Windows and can say that the trainer's is missing.
$target = 'x86_64-pc-windows-msvc'
cargo build --release --locked --target $target --package coord --config "target.$target.rustflags = ['-Ctarget-feature=+crt-static']"
Copy-Item "target/$target/release/coord.exe" $files

# The trainer must share libtorch's runtime. torch-sys's own flags leave out C++ exceptions.
$env:LIBTORCH = & "$files/coord.exe" setup --build cpu
$env:CXXFLAGS = '/EHsc /bigobj'
cargo build --release --locked --package coord-trainer --bin coord-trainer
Copy-Item target/release/coord-trainer.exe $files

$null = New-Item -ItemType Directory -Force "$files/tests/fixtures"
Copy-Item -Recurse -Force LICENSE, README.md, docs $files
Copy-Item -Recurse -Force tests/fixtures/shapes-sd "$files/tests/fixtures"
Compress-Archive -Force "$files/*" "out/release/coord-$version-windows-x86_64.zip"
