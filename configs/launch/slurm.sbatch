#!/bin/bash
# sbatch slurm.sbatch RECIPE [key=value...]
# The output folder must be on a file system that all nodes share. A job that is requeued continues by itself.
#SBATCH --job-name=gemma4-ft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --requeue
#SBATCH --signal=TERM@300

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:29500" \
    -m gemma4_ft train "$@"
