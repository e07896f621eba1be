#!/bin/bash
# Checks Hotloop inside other programs, on a GPU machine that has cmake and PyTorch but perhaps no cargo.
#
#   scripts/check-embedding.sh FOLDER
#
# FOLDER holds `libhotloop.so`, `cust-example` and the benchmark `latency`.
set -u

bin=$(realpath "$1")
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
status=0

c_programs() {
    { cmake -S "$root/cmake" -B "$work/build" -DHOTLOOP_PREBUILT="$bin/libhotloop.so" -DHOTLOOP_BUILD_TESTS=ON &&
        cmake --build "$work/build" -j 8 --target tensors trainer; } >"$work/log" 2>&1 || { cat "$work/log"; return 1; }
    export HOTLOOP_DEVICES=cuda:0,cuda:0
    timeout 25 "$work/build/tests/tensors" &
    timeout 25 "$root/capi/tests/trainer.sh" "$root/src/data/digits" "$work/build/tests/trainer" && wait $!
}
pytorch() { timeout 25 python3 "$root/examples/torch_dlpack.py" "$bin/libhotloop.so"; }
cust() { timeout 25 "$bin/cust-example"; }

declare -A running
for step in c_programs pytorch cust; do
    "$step" >"$work/$step" 2>&1 &
    running[$step]=$!
done
for step in "${!running[@]}"; do
    if wait "${running[$step]}"; then echo "== $step: ok"; else echo "== $step: FAILED"; status=1; fi
    cat "$work/$step"
done
echo "== latency"
timeout 30 "$bin/latency" || status=1
exit $status
