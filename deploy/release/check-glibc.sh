#!/bin/sh
# Fails if a program needs a newer glibc than the given one: check-glibc.sh 2.28 PROGRAM...
set -eu
allowed=$1
shift
for program; do
    symbols=$(objdump -T "$program")
    needed=$(printf '%s\n' "$symbols" | grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1)
    if [ "$(printf '%s\n' "$needed" "$allowed" | sort -V | tail -n 1)" != "$allowed" ]; then
        echo "$program needs glibc $needed, and a release may need at most $allowed" >&2
        exit 1
    fi
    echo "$program needs glibc $needed"
done
