#!/bin/sh
# Runs a cargo command for Windows with mingw: cargo.sh FOLDER build --bin coord
# FOLDER gets the standard library's source and the build. That library is compiled here, so rustup need not have the target.
set -eu
folder=$1 command=$2 target=x86_64-pc-windows-gnu
shift 2
version=$(rustc --version | cut -d ' ' -f 2)
library=$folder/rust-$version/lib/rustlib/src/rust/library
export RUSTC_BOOTSTRAP=1
[ -d "$library" ] || micromamba create -q -y -p "$folder/rust-$version" -c conda-forge --no-deps "rust-src=$version"
for object in rsbegin rsend; do
    [ -f "$library/$object.o" ] || rustc --target $target --emit obj -o "$library/$object.o" "$library/rtstartup/$object.rs"
done

# Nothing is optimised but unpacking and hashing, since only the build's time matters.
CARGO_TARGET_DIR=$folder/target __CARGO_TESTS_ONLY_SRC_ROOT=$library RUSTFLAGS="-L native=$library" \
    CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0 AWS_LC_SYS_PREBUILT_NASM=1 \
    exec cargo "$command" -Zbuild-std=std,panic_unwind --target $target \
    --config profile.dev.package.sha2.opt-level=3 --config profile.dev.package.zlib-rs.opt-level=3 "$@"
