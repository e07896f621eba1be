#!/bin/bash
# Data-parallel training on one GPU, as `check.sh parallel` runs it. Needs NCCL, torchrun and Open MPI's mpirun.
# All ranks talk over the loopback address. Arguments name single checks.
set -uo pipefail

# NCCL refuses two ranks on one GPU unless they seem to be on different machines.
if [[ ${1:-} == rank ]]; then
    NCCL_HOSTID=host-$$ exec "${@:2}"
fi

export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 MASTER_ADDR=127.0.0.1
# Processes take turns on the GPU, and larger buffers need fewer turns.
export NCCL_BUFFSIZE=$((32 << 20))
self=$(realpath "$0")
work=${WORK:-$(mktemp -d)}
limit=8
resume=(./hotloop train --resume --rank-time-limit "$limit" --json)
train=("${resume[@]}" --steps 80 --save-every 10)
test=(./suite --ignored --nocapture --exact)

by_torchrun() {
    timeout 60 torchrun --nproc-per-node 2 --master-addr "$MASTER_ADDR" --local-addr "$MASTER_ADDR" \
        --master-port "$MASTER_PORT" --no-python "$self" rank "$@"
}

by_mpirun() {
    timeout 60 mpirun -n 2 --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo "$self" rank "$@"
}

# Starts task $1 of 2 in the background with the variables that srun sets.
as_task() {
    SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_PROCID=$1 SLURM_LOCALID=$1 "$self" rank "${@:2}" &
    tasks[$1]=$!
}

# Waits for task $1, which must end with status $2 within $3 seconds.
ends_with() {
    timeout "$3" tail --pid "${tasks[$1]}" -s 0.05 -f /dev/null || kill -KILL "${tasks[$1]}"
    wait "${tasks[$1]}"
    local status=$?
    echo "task $1 ended with status $status"
    [[ $status == "$2" ]]
}

by_slurm() {
    as_task 0 "$@"
    as_task 1 "$@"
    ends_with 0 0 60
    local first=$?
    ends_with 1 0 15 && return $first
}

large() { "$1" "${test[@]}" "parallel::large::$2"; }

threads() { large env two_threads_train_gpt_mini_as_one_worker; }
empty_shares() { large env every_reference_model_trains_with_an_empty_share; }
torchrun_ranks() { large by_torchrun two_processes_train_gpt_mini_as_one_worker; }
mpirun_ranks() { large by_mpirun two_processes_train_gpt_mini_as_one_worker; }
slurm_ranks() { large by_slurm two_processes_run_every_collective_and_agree_on_faults; }
ordered_sums() { large by_slurm two_processes_add_in_order; }
every_type() { large by_slurm two_processes_exchange_every_type; }
gradients() { large by_slurm two_processes_pass_gradients_through_collectives; }
recording_alone() { large by_slurm two_processes_agree_while_one_records_again_alone; }
differing_calls() { large by_slurm two_processes_whose_calls_differ_both_get_an_error; }
silent_peer() { large by_slurm a_process_whose_peer_falls_silent_in_a_replay_gives_up_with_its_weights_whole; }
sharded_ranks() { by_slurm "${test[@]}" sharding::training::two_processes_keep_every_bit; }
sharded_memory() { by_slurm "${test[@]}" sharding::memory::two_processes_hold_what_the_arithmetic_says; }
absent_peer() { as_task 0 "${test[@]}" parallel::large::a_process_whose_peer_never_joins_gives_up && ends_with 0 0 30; }

# Starts `hotloop train` as two tasks, and waits for the first checkpoint in the folder $1.
train_until_saved() {
    for task in 0 1; do as_task $task "${train[@]}" --out "$1"; done
    timeout 40 bash -c 'until compgen -G "$0/checkpoints/step-*.safetensors"; do sleep 0.01; done' "$1"
}

killed_rank() {
    train_until_saved "$work/killed"
    kill -KILL "${tasks[1]}"
    local began=$EPOCHREALTIME
    ends_with 0 1 $((limit + 2)) || return
    awk "BEGIN { print \"rank 0 ended\", $EPOCHREALTIME - $began, \"s after the kill\" }"
    "${train[@]}" --out "$work/killed" | grep '"workers":1,.*"steps":80,"resumed_from":[1-7]0'
}

# Kills one of two sharded ranks at random moments, each second time in a save. They must end as an unsharded job left alone.
killed_shards() {
    local turn folder=$work/killed-shards
    local sharded=("${resume[@]}" --steps 40 --save-every 2 --shard all --out "$folder")
    for turn in 0 1 2 3; do
        local before
        before=$(ls "$folder/checkpoints" 2>/dev/null)
        for task in 0 1; do as_task $task "${sharded[@]}"; done
        timeout 40 bash -c 'until [[ $(ls "$0/checkpoints" 2>/dev/null) != "$1" ]] && compgen -G "$0/checkpoints/step-*$2"; do :; done' \
            "$folder" "$before" "$( ((turn % 2)) && echo .partial || echo '[0-9][0-9][0-9][0-9][0-9].safetensors')" >/dev/null || return
        ((turn % 2)) || sleep "0.$((RANDOM % 10))"
        kill -KILL "${tasks[turn / 2]}"
        ends_with $((1 - turn / 2)) 1 $((limit + 2)) || return
    done
    by_slurm "${sharded[@]}" && by_slurm "${resume[@]}" --steps 40 --out "$work/whole" && cmp "$folder"/model.safetensors "$work"/whole/model.safetensors
}

stopped_rank() {
    train_until_saved "$work/stopped"
    kill -TERM "${tasks[1]}"
    ends_with 0 143 20
    local first=$?
    ends_with 1 143 20 && ((first == 0)) && by_slurm "${train[@]}" --out "$work/stopped"
}

doctor() { "$@" | awk '{ print } /^2 ranks met/ { met = 1 } END { exit !met }'; }
doctor_threads() { doctor ./hotloop doctor --device cuda:0,cuda:0; }
doctor_ranks() { doctor by_torchrun ./hotloop doctor; }

unbroken_run() { by_slurm "${train[@]}" --out "$work/unbroken"; }

profiled() {
    "${@:2}" --steps 10 --model gpt-mini --batch 16 --data "$self" --json --profile "$work/$1" 2>"$work/$1.table" &&
        python3 "$(dirname "$self")/check-overlap.py" "$work/$1/trace.json" &&
        grep -A 4 '^2 rank(s): .* waited longest for rank' "$work/$1.table"
}
profiled_threads() { profiled threads ./hotloop train --device cuda:0,cuda:0; }
profiled_ranks() { profiled ranks by_torchrun ./hotloop train; }

# The step of gpt2 with one NCCL rank, and so with its buckets, against the plain one. They take turns, since the card's
# clock varies between runs by as much as the bound.
overhead() {
    step_ms() { env "$@" ./hotloop bench gpt2 --json | sed -n 's/.*"step_ms":\([0-9.]*\).*/\1/p'; }
    for _ in 1 2 3; do echo "$(step_ms) $(step_ms RANK=0 WORLD_SIZE=1)"; done |
        awk '{ print; plain += $1; ranked += $2; count += NF } END { print "ratio", ranked / plain; exit (count != 6 || ranked / plain > 1.03) }'
}

# Runs the named checks side by side, each with a port of its own, and prints their logs.
side_by_side() {
    local name checks=() failed=0
    for name in "$@"; do
        port=$((${port:-29600} + 2))
        (
            SECONDS=0
            MASTER_PORT=$port "$name"
            status=$?
            echo "== $name: status $status after $SECONDS s"
            exit $status
        ) >"$work/$name.log" 2>&1 &
        checks+=($!)
    done
    for name in "${checks[@]}"; do wait "$name" || failed=1; done
    for name in "$@"; do grep -v '^$' "$work/$name.log"; done
    return $failed
}

if (($#)); then
    side_by_side "$@"
    exit
fi
status=0
side_by_side threads empty_shares torchrun_ranks mpirun_ranks slurm_ranks differing_calls absent_peer || status=1
# Its queued replays must drain in a stated time, which they may not while it takes turns on the GPU with others.
side_by_side silent_peer || status=1
side_by_side ordered_sums every_type gradients recording_alone doctor_threads doctor_ranks || status=1
side_by_side killed_rank stopped_rank unbroken_run profiled_threads profiled_ranks || status=1
cmp "$work"/{stopped,unbroken}/model.safetensors || status=1
side_by_side sharded_ranks sharded_memory killed_shards || status=1
side_by_side overhead || status=1
exit $status
