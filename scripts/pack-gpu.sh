#!/bin/bash
# Packs the test suite, the command and the C library into a folder that runs on a GPU machine without Rust.
#
#   scripts/pack-gpu.sh [FOLDER]     then, on that machine:  FOLDER/check.sh
set -euo pipefail

cd "$(dirname "$0")/.."
out=${1:-dist}
mkdir -p "$out"

# Builds, and copies each executable that cargo names into the folder, without its hash or its symbols.
pack() {
    cargo "$@" --locked --message-format=json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
        while read -r path; do
            strip "$path" -o "$out/$(basename "$path" | sed -E 's/-[0-9a-f]{16}$//')"
        done
}

# The tests keep their overflow checks. The release build comes last, so that its `hotloop` is the one that stays.
pack test --no-run --test suite --test command
pack test --no-run -p hotloop-lm --test language
pack build --release --workspace --lib --bin hotloop --example eager-cost --example save-cost --example sparse-cost --example costs \
    --example pipeline --example latency --example attention-cost --example gemm-cost --example embedding-cost --example vit --example autoencoder
strip "${CARGO_TARGET_DIR:-target}/release/libhotloop.so" -o "$out/libhotloop.so"
scripts/build-cust.sh "$out/cust-example"
cp -r --parents Cargo.toml capi cmake examples/*.{c,cpp,py} src/data/digits lm/tests/fixtures scripts/check-{soak.py,runtime.sh,embedding.sh,versions.py,profile.py,parallel.sh,sparse.sh,overlap.py,precision.py} bench/{peer,sparse,attention,convolutions,finetune,images,models}.py "$out"
cp scripts/check-gpu.sh "$out/check.sh"
echo "packed $(du -sh "$out" | cut -f1) into $out"
