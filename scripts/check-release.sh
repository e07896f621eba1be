#!/bin/bash
# Gets the last commit in each way that a user can, and trains with it in an empty folder outside the checkout:
# `cargo install --git`, the packaged crates, and a new crate with a git dependency and the README's trainer.
#
#   scripts/check-release.sh [--debug]     with --debug, the install is unoptimised too, and its size is not checked
#
# CARGO_TARGET_DIR names a folder in which builds are kept between runs.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$checkout/target/release-check}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone -q "$checkout" "$work/hotloop"
url=file://$work/hotloop

# Cargo takes a packaged crate for unchanged if its version and place are, so only the builds outlive a run.
mkdir -p "$work/target" "$target"/{debug,release}
ln -s "$target"/{debug,release} "$work/target"
export CARGO_TARGET_DIR=$work/target
# One unoptimised profile for all but the install, so that they share their dependencies.
quick=(opt-level=0 debug=false 'package."*".opt-level=0' 'package."*".debug=false' 'package."*".debug-assertions=false')
quick=("${quick[@]/#/--config=profile.dev.}")

# Prints two losses, and fails unless the second is clearly the lower.
falls() {
    echo "$1: the loss goes from $2 to $3"
    awk -v before="$2" -v after="$3" 'BEGIN { exit !(after > 0 && after < 0.7 * before) }'
}

# The held-out loss after training with this command and these flags.
loss() (
    cd "$(mktemp -d -p "$work")"
    "$1" train --batch 16 --out run --json "${@:2}" | sed -n 's/.*"loss":\([0-9.e-]*\).*/\1/p'
    test -s run/model.safetensors || { echo "no weights were written" >&2 && exit 1; }
)

trains() {
    local before after
    before=$(loss "$2" --steps 0)
    after=$(loss "$2" --steps 30)
    falls "$1" "$before" "$after"
}

cd "$work"
cargo install --locked --git "$url" hotloop-cli --root installed "${quick[@]}" "$@"

# To verify a package, Cargo unpacks it and builds it against the other packages, which leaves the command.
rm -f target/debug/hotloop
(cd hotloop && cargo package --workspace --locked "${quick[@]}")
cp target/debug/hotloop packaged

cargo new -q --vcs none trainer
cargo add -q --manifest-path trainer/Cargo.toml hotloop --git "$url"
awk '/^```/ { if (inside) exit; inside = /rust/; next } inside' hotloop/README.md >trainer/src/main.rs
cargo build --manifest-path trainer/Cargo.toml "${quick[@]}"

# Nothing that was built may need the sources.
rm -rf hotloop trainer target/package
trains "cargo install" "$work/installed/bin/hotloop"
trains "the packages" "$work/packaged"
losses=$(cd "$(mktemp -d -p "$work")" && "$work/target/debug/trainer" | grep -oE '[0-9]+\.[0-9]+')
falls "a new crate" "$(head -n 1 <<<"$losses")" "$(tail -n 1 <<<"$losses")"

if [ "${1:-}" != --debug ]; then
    strip installed/bin/hotloop
    size=$(stat -c %s installed/bin/hotloop)
    echo "the stripped command has $size bytes, and may have 25,000,000"
    test "$size" -lt 25000000
fi
echo "all passed"
