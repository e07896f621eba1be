#!/bin/bash
# Checks the runtime on a GPU machine that has nvcc, cmake and NVIDIA's pip wheels, but perhaps no cargo.
#
#   scripts/check-runtime.sh FOLDER
#
# FOLDER holds `hotloop`, `libhotloop.so`, and the examples `costs`, `pipeline`, `vit` and `autoencoder`.
set -u

bin=$(realpath "$1")
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
failed=()

check() {
    echo "== $1"
    "$1" || failed+=("$1")
}

c_and_cpp() {
    { cmake -S "$root/cmake" -B "$work/build" -DHOTLOOP_PREBUILT="$bin/libhotloop.so" \
        -DHOTLOOP_BUILD_TESTS=ON -DHOTLOOP_TEST_GPU=ON && cmake --build "$work/build" -j 8; } >"$work/log" 2>&1 ||
        { cat "$work/log"; return 1; }
    ctest --test-dir "$work/build" -R '^cuda' --timeout 40 --output-on-failure | grep -v ' Start '
    return "${PIPESTATUS[0]}"
}

examples() {
    timeout 30 "$bin/costs" && timeout 30 "$bin/pipeline" && timeout 30 "$bin/autoencoder" &&
        timeout 30 "$bin/vit" "$work/one" && timeout 30 "$bin/vit" "$work/two" cuda:0 cuda:0
}

# Every library must be there, with the version that its package or its file's name gives.
doctor() { timeout 30 "$bin/hotloop" doctor --json | python3 "$root/scripts/check-versions.py"; }

train() { timeout 30 "$bin/hotloop" train --device cuda --steps 20 --json; }

wheels_only() (
    HOTLOOP_CUDA_PATH=$(printf '%s:' "$wheels"/*/lib)
    export HOTLOOP_CUDA_PATH
    doctor && train
)

cublaslt_hidden() (
    mkdir "$work/few" && ln -s "$wheels"/*/lib/libnvrtc* "$work/few"
    export HOTLOOP_CUDA_PATH=$work/few
    ! "$bin/hotloop" doctor >"$work/doctor" && grep '^Problem.*pip install nvidia-cublas' "$work/doctor" &&
        ! train 2>"$work/train" && grep 'pip install nvidia-cublas' "$work/train"
)

wheels=$(python3 -c 'import nvidia; print(nvidia.__path__[0])')
for step in c_and_cpp examples doctor wheels_only cublaslt_hidden; do check "$step"; done
echo "failed: ${failed[*]:-nothing}"
[ ${#failed[@]} -eq 0 ]
