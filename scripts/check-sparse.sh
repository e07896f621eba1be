#!/bin/bash
# Times 2:4 sparse matmuls and layers. Given a text, it first checks that gpt-mini learns it nearly as well with sparse
# matmuls as without, and resumes bit for bit. Runs in the folder that pack-gpu.sh makes.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

# PyTorch is imported meanwhile, and starts timing when the pipe closes.
exec 3> >(python3 bench/sparse.py --wait)
peer=$!

if [ $# -gt 0 ]; then
    train=(./hotloop train --model gpt-mini --device cuda --data "$1" --json)
    "${train[@]}" >"$folder/dense.json" &
    dense=$!
    "${train[@]}" --sparse=forced --out "$folder/alone" >"$folder/sparse.json" &
    alone=$!
    train+=(--sparse=forced --out "$folder/stopped" --save-every 200 --resume)
    "${train[@]}" >/dev/null &
    stopped=$!
    while kill -0 $stopped && ! compgen -G "$folder/stopped/checkpoints/*" >/dev/null; do sleep 0.02; done
    kill -TERM $stopped
    wait $stopped || [ $? = 143 ]
    "${train[@]}" >"$folder/resumed.json"
    wait $dense
    wait $alone
    cat "$folder"/{dense,sparse,resumed}.json
    cmp "$folder"/{alone,stopped}/model.safetensors
    cat "$folder"/{dense,sparse,resumed}.json | python3 -c '
import json, sys
dense, sparse, resumed = map(json.loads, sys.stdin)
assert abs(sparse["loss"] - dense["loss"]) <= 0.05, "the sparse loss is too far from the dense one"
assert 0 < resumed["resumed_from"] < resumed["steps"], "the run was not stopped on its way"'
fi

./sparse-cost
exec 3>&-
wait $peer
