#!/bin/bash
# From the repository's root, on a file system that all nodes share:
#   sbatch docs/launch/slurm.sh RUN_FOLDER sft --model_type=llada_base --data=corpus
# Submitting the same line again, or a requeue, resumes the run.
#SBATCH --job-name=rainbow
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@240
set -euo pipefail

# SIGTERM comes four minutes before the time limit. The launcher then waits this many seconds for the checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=180

run=$1
shift
flags=("$@" --output_dir "$run")
if [[ -f $run/run.json ]]; then flags+=(--resume_dir "$run"); fi

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# SLURM_NODEID differs from node to node, so the inner shell expands it.
# From Slurm 22.05 to 23.11, srun does not inherit the job's --cpus-per-task.
srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c 'exec .venv/bin/accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "${CONFIG:-docs/launch/ddp_nodes.yaml}" \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "${nodes%%$'\n'*}" --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    main.py "${flags[@]}"
