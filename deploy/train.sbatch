#!/bin/bash
# A daemon on each node, shared by that node's ranks. With your environment active:
#   sbatch deploy/train.sbatch train.py --epochs 90
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G
set -euo pipefail

on_each_node() {
    set -euo pipefail
    # Not in TMPDIR, which may be on a network file system or too long for a socket's path.
    folder=$(mktemp -d /tmp/feedline-XXXXXX)
    export FEEDLINE_ADDRESS=$folder/daemon.sock
    trap 'feedline stop || true; rm -rf "$folder"' EXIT
    feedline serve --detach
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
        --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$RENDEZVOUS" "$@"
}

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export RENDEZVOUS=${nodes%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))
# The daemon starts inside the step, so it has the step's cores and memory, and ends with it.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    bash -c "$(declare -f on_each_node); on_each_node \"\$@\"" bash "$@"
