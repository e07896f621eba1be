#!/bin/bash
# Runs in the folder that pack-gpu.sh makes, as check.sh.
#
#   check.sh            the GPU tests
#   check.sh memcheck   the tests of operations and updates, under compute-sanitizer
#   check.sh racecheck  those that use Hotloop's own kernels, under its race detector
#   check.sh runtime    the C and C++ tests and the checks of `doctor`; needs cmake and nvcc
#   check.sh saving     a run that is killed 50 times, and what a checkpoint of gpt2 costs
#   check.sh endurance  200,000 steps of mlp, a tuning run, and 6,000 rounds of making and dropping workers; needs the GPU to itself
#   check.sh profile    the profiler on gpt2, against events and ncu
#   check.sh parallel   two ranks on one GPU, as threads and as processes; needs torchrun and mpirun
#   check.sh sparse [T] 2:4 sparse matmuls beside PyTorch and the bare library; with a text, gpt-mini --sparse too
#   check.sh embedding  the C trainer, PyTorch through DLPack, cust, and latency beside training; needs cmake and PyTorch
#   check.sh attention  attention's times and errors, beside PyTorch's
#   check.sh gemm       our GEMM beside cuBLASLt, the memory-bound kernels beside a copy, and convolutions beside cuDNN
#   check.sh lookups    embedding tables with their gradients
#   check.sh bench W..  those workloads, beside PyTorch
set -euo pipefail
cd "$(dirname "$0")"
export HOTLOOP_COMMAND=$PWD/hotloop

gpu_tests() { ./suite --list --ignored --skip nvrtc --skip stub_ --skip chromium --skip published --skip python_ --skip two_processes_ --skip parallel::large --skip endurance:: | sed -n 's/: test$//p'; }

# Runs the tests named on standard input in $1 processes, each after the command that follows. Most of their time goes
# to compiling kernels, of which one process does little at once.
in_shards() {
    local names shards=$1
    shift
    names=$(cat)
    for shard in $(seq "$shards"); do awk "NR % $shards == $shard - 1" <<<"$names" | xargs; done |
        xargs -L 1 -P "$shards" "$@" ./suite --ignored --format terse --test-threads 4 --exact
}

case ${1:-tests} in
tests)
    status=0
    gpu_tests | grep -v '_alone$\|^workers::' | in_shards 10 || status=1
    gpu_tests | grep '_alone$\|^workers::' | xargs ./suite --ignored --nocapture --exact || status=1
    ./command --ignored --format terse || status=1
    (cd lm && ../language --ignored --format terse cuda --skip endurance::) || status=1
    exit $status
    ;;
memcheck)
    # NVIDIA's own kernels are not ours to check, and the largest shapes would take too long.
    gpu_tests | grep '^ops::\|^optim::\|^passes::\|^gemm::\|^fp8::\|^bf16_state::\|^lm_head::any\|^programs::first\|^parallel::gradients::the_mean' |
        grep -v '_alone$\|billion\|::fused::\|131072' |
        HOTLOOP_BRIEF=1 in_shards 6 compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no \
            --kernel-name-exclude 'regex=nvjet|cutlass|xmma|cudnn|gemm|gemv|splitK'
    ;;
racecheck)
    # This tool reports races in cuBLASLt's kernels, and a filter on kernel names makes those fault. So it checks them
    # all, and its report is filtered.
    gpu_tests | grep '::a_16_bit_layer_repeats\|^ops::\|^optim::\|^gemm::\(each\|random\)\|^fp8::\(our\|a_layer\|an_act\)\|^passes::\(training\|many\|a_cross\)\|^programs::first' |
        awk '!/^ops::attention/ || /::everything/' | grep -v '_alone$\|billion\|many_rows\|^ops::\(conv\|matmul\|recurrent\)' |
        HOTLOOP_BRIEF=1 in_shards 6 compute-sanitizer --tool racecheck --print-limit 0 | tee races.log
    grep -q 'RACECHECK SUMMARY' races.log
    awk '/Error|Warning|access at/ && !/access at nvjet/ { found = 1 } END { exit found }' races.log
    ;;
runtime)
    scripts/check-runtime.sh .
    ;;
saving)
    HOTLOOP_KILLS=50 ./suite --ignored --nocapture run::kills::
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    ./save-cost "$folder"
    ;;
endurance)
    ./suite --ignored --nocapture --test-threads 1 endurance::
    (cd lm && ../language --ignored --nocapture endurance::)
    ;;
profile)
    python3 scripts/check-profile.py ./hotloop profile
    ;;
embedding)
    scripts/check-embedding.sh .
    ;;
parallel)
    scripts/check-parallel.sh "${@:2}"
    ;;
gemm)
    ./gemm-cost
    python3 bench/convolutions.py
    ;;
lookups)
    ./embedding-cost
    ;;
attention)
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    ./attention-cost "$folder"
    python3 bench/attention.py times
    python3 bench/attention.py errors "$folder"
    ;;
sparse)
    scripts/check-sparse.sh "${@:2}"
    ;;
bench)
    # The peers compile side by side first. What they timed meanwhile is forgotten, so that they tune on a quiet GPU.
    export TORCHINDUCTOR_CACHE_DIR=$PWD/inductor
    if [ ! -d inductor ]; then
        printf '%s\n' "${@:2}" | TORCHINDUCTOR_COMPILE_THREADS=4 xargs -n 1 -P 8 python3 bench/peer.py --modes=compile >/dev/null
    fi
    find inductor -name '*.best_config' -delete
    ./hotloop bench "${@:2}" --json
    ./eager-cost
    python3 bench/peer.py "${@:2}" --modes eager compile
    ;;
*)
    echo "usage: $0 [tests | memcheck | racecheck | runtime | saving | endurance | profile | parallel | embedding | attention | gemm | lookups | sparse [TEXT] | bench WORKLOAD...]" >&2
    exit 2
    ;;
esac
