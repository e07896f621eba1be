#!/bin/bash
# Builds the release's examples, its README's trainer and its C and C++ programs against today's code. A program is
# skipped only if CHANGELOG.md names its path.
#
#   scripts/check-released-programs.sh BUILD
#
# BUILD is a folder in which cmake/ has been built. Rust is type-checked against what Clippy leaves in the target folder.
set -euo pipefail

release=ea523e2
build=$(realpath "$1")
cd "$(dirname "$0")/.."
today=$PWD
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
git archive $release README.md examples bench capi/tests | tar -x -C "$old"

# Runs cargo, and prints rustc's arguments for each of the crates that the pattern $1 matches.
externs() {
    cargo "${@:2}" | sed -nE 's/.*"kind":\["lib"\].*"name":"('"$1"')".*"test":false\},"features".*"([^"]*\.rmeta)".*/--extern=\1=\2/p'
}
json=--message-format=json-render-diagnostics
own=$(externs 'hotloop|serde_json|tokenizers' clippy --workspace --all-targets --all-features --locked $json -- -D warnings)

# The build scripts of cust and cublas-sys want a toolkit's folder, but a check links nothing from it.
mkdir -p "$old/cuda/lib64"
sed -i '/^hotloop = /d' "$old/examples/cust/Cargo.toml"
cust=$(CUDA_LIBRARY_PATH=$old/cuda CUBLAS_LIB_DIR=$old/cuda/lib64 externs 'cust|cublas_sys' \
    check --manifest-path "$old/examples/cust/Cargo.toml" -p cust -p cublas-sys --target-dir "$target/released-cust" $json)

rust() {
    # shellcheck disable=SC2086 # one argument to a line
    (IFS=$'\n' && rustc --edition 2024 --crate-name program --emit metadata --cap-lints allow -o "$old/program.rmeta" \
        -L "dependency=$target/debug/deps" -L "dependency=$target/released-cust/debug/deps" $own $cust "$1")
}
readme() { awk '/^```/ { if (inside) exit; inside = /rust/; next } inside' "$1" >readme.rs && rust readme.rs; }
c() {
    cc -Werror={implicit-function-declaration,incompatible-pointer-types,int-conversion} -I "$today/capi/include" "$1" \
        -o program "$build/libhotloop.so.0" -lpthread -lm
}
cpp() {
    c++ -I "$today/capi/include" -I "$today/capi/hppl/include" "$1" \
        -o program "$build/libhotloop_hppl.a" "$build/libhotloop.so.0" -lpthread
}

status=0
check() {
    for program in "${@:2}"; do
        if grep -qswF "$program" "$today/CHANGELOG.md"; then
            echo "skipped, as the changelog names it: $program"
        elif "$1" "$program"; then
            echo "builds: $program"
        else
            echo "FAILED: $program of $release no longer builds. Fix that, or give its upgrade step in CHANGELOG.md."
            status=1
        fi
    done
}
cd "$old"
check readme README.md
check rust examples/*.rs examples/cust/src/main.rs bench/*.rs
check c examples/*.c capi/tests/*.c
check cpp examples/*.cpp capi/tests/*.cpp
exit $status
