#!/usr/bin/env bash
# Runs the PyTorch example, and checks the kind of memory and the path that it reports.
# Usage: pytorch.sh MEMORY PATH [ALLOCATOR_SETTINGS]
set -euo pipefail
memory=$1 path=$2

if ! python3 -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
    echo "SKIP pytorch: python3 has no torch"
    exit
fi
unset PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF
if [ $# -gt 2 ]; then
    export PYTORCH_CUDA_ALLOC_CONF=$3
fi
export OMP_NUM_THREADS=1 PYTHONFAULTHANDLER=1 PYTHONDONTWRITEBYTECODE=1 PEAL_LOG=warn
log=$(mktemp)
trap 'rm "$log"' EXIT
# This is torchrun, on a node that needs no network, nor a name that resolves.
GLOO_SOCKET_IFNAME=lo python3 -m torch.distributed.run --nproc-per-node 2 \
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
    "$(dirname "$0")/../examples/pytorch/ring.py" 2>&1 | tee "$log"

for rank in 0 1; do
    if ! grep -Eq "rank $rank on [a-z0-9:]+: $memory memory, over $path$" "$log"; then
        echo "rank $rank should have had $memory memory, over $path"
        exit 1
    fi
done
