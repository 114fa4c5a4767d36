#!/bin/bash
# One raybat command on several nodes. From the checkout, on a file system that all nodes share:
#
#     sbatch cloud/slurm.sbatch tune --data store --out run --trials 24
#
# Options before this file's name override those below, as in `sbatch --nodes=4 --partition=gpu cloud/slurm.sbatch`.
#SBATCH --job-name=raybat
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=12:00:00
# Five minutes before the limit the command checkpoints, and the job goes back into the queue, to go on in the same log.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# If your site needs `module load`, for Python or a C compiler, it goes here.
if [ -d .venv ]; then PATH=$PWD/.venv/bin:$PATH; fi
exec python -m raybat.cluster.slurm "$@"
