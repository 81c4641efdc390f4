#!/bin/sh
# Downloads a release of coord for Linux, verifies its checksum, and unpacks it.
#
#     sh install.sh [--prefix FOLDER] [--from URL_OR_FOLDER]
set -eu

# The copy of this script in a release has that release's URL here.
published_at=

fail() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

fetch() {
    case $from in
        http://* | https://*) curl --fail --silent --show-error --location --retry 3 --output "$work/$1" "$from/$1" ;;
        *) cp -- "$from/$1" "$work/$1" ;;
    esac || fail "cannot get $from/$1; --from names the URL or the folder of a release's files"
}

# All the work is in a function, so that a script that was cut off during its download does nothing.
main() {
    from=$published_at prefix=${HOME:-}/.local
    if [ "$(id -u)" = 0 ]; then prefix=/usr/local; fi
    while [ $# -gt 0 ]; do
        case $#:$1 in
            *:--from=?*) from=${1#*=} ;;
            *:--prefix=?*) prefix=${1#*=} ;;
            1:* | *:-h | *:--help) fail "the options are --prefix FOLDER and --from URL_OR_FOLDER" ;;
            *:--from) from=$2 && shift ;;
            *:--prefix) prefix=$2 && shift ;;
            *) fail "$1 is no option; the options are --prefix FOLDER and --from URL_OR_FOLDER" ;;
        esac
        shift
    done
    [ -n "$from" ] || fail "this copy of the script belongs to no release; give --from the URL or the folder of one"
    [ "$(uname -s)" = Linux ] || fail "this script installs coord on Linux only"
    from=${from%/} work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT

    fetch SHA256SUMS
    line=$(grep -E "^[0-9a-f]{64}  coord-[^/]*-linux-$(uname -m)\.tar\.gz$" "$work/SHA256SUMS" | head -n 1)
    [ -n "$line" ] || fail "that release has no build for $(uname -m); build coord with \`make install\`"
    tarball=${line#*  }
    fetch "$tarball"
    (cd "$work" && printf '%s\n' "$line" | sha256sum --check --status) ||
        fail "$tarball does not match its checksum, so nothing was installed; run this again, and report it if it stays so"

    mkdir "$work/coord"
    tar xzf "$work/$tarball" -C "$work/coord" --strip-components=1 --no-same-owner
    mkdir -p -- "$prefix/bin" "$prefix/share/doc" || fail "cannot write to $prefix; choose another --prefix, or use sudo"
    # Removing the old files first lets a running agent go on with them.
    cp -r --remove-destination -- "$work/coord/bin" "$work/coord/share" "$prefix" ||
        fail "cannot write to $prefix; choose another --prefix, or use sudo"
    rm -rf -- "$work/coord/bin" "$work/coord/share" "$prefix/share/doc/coord"
    cp -r -- "$work/coord" "$prefix/share/doc/coord"
    version=$("$prefix/bin/coord" --version) || fail "coord does not start here; it needs glibc 2.28 or newer"

    printf '%s\n' "$version is in $prefix/bin, and its manual in $prefix/share/doc/coord."
    case :$PATH: in *:"$prefix/bin":*) ;; *) printf '%s\n' "Add $prefix/bin to your PATH." ;; esac
    echo "On a machine that trains, run \`coord setup\` next."
}

main "$@"
