#!/usr/bin/env bash
# A whole cluster on this machine: a coordinator and two agents that share nothing but a network.
# usage: run.sh FOLDER_WITH_COORD OUT_DIR
set -euo pipefail
bin=$1 out=$2 demo=$(dirname "$0")/../../docs/examples/demo
state=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null; wait; rm -rf "$state"' EXIT

# Waits for a command to succeed, unless one of the servers dies first.
await() {
    until "$@"; do
        if (($(jobs -rp | wc -l) < servers)); then
            cat "$state"/*.log >&2
            exit 1
        fi
        sleep 0.1
    done
}
agents_joined() { (($("$bin/coord" agents --token-file "$admin" | wc -l) == 3)); }

"$bin/coord" serve --listen 127.0.0.1:0 --data-dir "$state/coordinator" 2> "$state/coordinator.log" &
servers=1 admin=$state/coordinator/admin.token
await test -e "$admin"

for name in left right; do
    "$bin/coord" agent --name $name --device cpu --threads 1 --data-dir "$state/$name" \
        --token-file "$state/coordinator/agent.token" 2> "$state/$name.log" &
done
servers=3
await agents_joined
"$bin/coord" agents --token-file "$admin"

"$bin/coord" submit "$demo/job.toml" --out "$out" --token-file "$admin"
"$bin/coord-demo" "$out/before-and-after.png" "$demo"/images/0[0-3].png "$out"/samples/sks-circle-step00000{000,400}-0?.png
echo "$out/before-and-after.png shows the subject (top), and the model's idea of it before (middle) and after (bottom)."
