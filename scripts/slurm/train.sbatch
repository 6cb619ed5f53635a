#!/usr/bin/env bash
# One torchrun on each node, with a rank for each of its GPUs. From the checkout's root, on a shared file system:
#
#   launch/setup
#   sbatch --nodes 2 --gpus-per-node 8 scripts/slurm/train.sbatch grpo --recipe gsm8k
#
#SBATCH --job-name=spmd_rl
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail

algorithm=${1:?usage: sbatch [sbatch options] train.sbatch ALGORITHM [flags]}
shift
python=$SLURM_SUBMIT_DIR/.venv/bin/python
[[ -x $python ]] || { echo "error: no $python; run launch/setup, and submit from the checkout's root" >&2; exit 2; }
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

exec srun --kill-on-bad-exit=1 "$python" -m torch.distributed.run \
    --nnodes "${#nodes[@]}" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))" \
    -m "spmd_rl.$algorithm" "$@"
