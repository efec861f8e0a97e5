#!/usr/bin/env bash
# Runs a program of the bundle's with its Python package, and checks the memory and the path that an example reports.
# Usage: python.sh run PROGRAM [WORD...] | torchrun RANKS PROGRAM [WORD...] | check RANKS PATH | gemm PATH
#     | ring MEMORY PATH [ALLOCATOR_SETTINGS]
set -euo pipefail
cd "$(dirname "$0")/.."

if ! python3 -c 'import importlib.util as it, sys; sys.exit(not all(map(it.find_spec, ["torch", "triton", "cupy"])))'; then
    echo "SKIP python: python3 lacks torch, triton or cupy"
    exit
fi
unset PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF
export PYTHONPATH=$PWD/bindings/python/python OMP_NUM_THREADS=1 PYTHONFAULTHANDLER=1 PYTHONDONTWRITEBYTECODE=1
log=$(mktemp)
trap 'rm "$log"' EXIT

# This is torchrun, on a node that needs no network, nor a name that resolves.
launch() {
    GLOO_SOCKET_IFNAME=lo python3 -m torch.distributed.run --nproc-per-node "$1" \
        --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "${@:2}"
}

case $1 in
run)
    python3 "${@:2}"
    ;;
torchrun)
    launch "${@:2}"
    ;;
check)
    launch "$2" --no-python peal check --json "$log"
    grep -q '"gpu": "' "$log"
    [ "$(grep -c "\"data_path\": \"$3\"" "$log")" = $(($2 * $2)) ]
    ;;
gemm)
    python3 examples/python/triton_gemm.py | tee "$log"
    grep -q "went by $2," "$log"
    ;;
ring)
    if [ $# -gt 3 ]; then
        export PYTORCH_CUDA_ALLOC_CONF=$4
    fi
    launch 2 examples/python/ring.py 2>&1 | tee "$log"
    [ "$(grep -c "in $2 memory by $3$" "$log")" = 2 ]
    ;;
*)
    exit 2
    ;;
esac
