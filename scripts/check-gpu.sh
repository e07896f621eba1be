#!/bin/bash
# Runs in the folder that pack-gpu.sh makes, as check.sh.
#
#   check.sh            the GPU tests
#   check.sh memcheck   the tests with small shapes, under compute-sanitizer
#   check.sh bench W..  those workloads, beside PyTorch
set -euo pipefail
cd "$(dirname "$0")"

case ${1:-tests} in
tests)
    status=0
    ./suite --ignored --format terse --skip nvrtc --skip stub_ --skip published || status=1
    HOTLOOP_COMMAND=$PWD/hotloop ./command --ignored --format terse --skip nvrtc --skip stub_ --skip published || status=1
    exit $status
    ;;
memcheck)
    # NVIDIA's own kernels are not ours to check, and failed allocations are tested on purpose.
    compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no \
        --kernel-name-exclude 'regex=nvjet|cutlass|xmma|cudnn|gemm|gemv|splitK' \
        ./suite --ignored --format terse $(./suite --list --ignored | sed -n -E 's/^((ops|step|passes|optim|data).*cuda): test$/\1/p') \
        --skip past_32_bits --skip two_billion --skip captures_
    ;;
bench)
    ./hotloop bench "${@:2}" --json
    ./eager-cost
    python3 bench/peer.py "${@:2}"
    ;;
*)
    echo "usage: $0 [tests | memcheck | bench WORKLOAD...]" >&2
    exit 2
    ;;
esac
