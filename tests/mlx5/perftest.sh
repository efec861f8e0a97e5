#!/bin/sh
# Runs one of perftest's programs as server and client, in a network of their own.
# Arguments: the program that runs a command over the model, perftest's folder, the program's name, and its options.
set -eu
model=$1 program=$2/$3
shift 3
set -- timeout 60 "$model" "$program" --ib-dev mlx5_0 --gid-index 1 --CPU-freq --iters 100 "$@"
ip link set lo up
"$@" >/dev/null &
server=$!
until ss --no-header --listening --tcp | grep -q .; do
    kill -0 $server
    sleep 0.05
done
"$@" 127.0.0.1
wait $server
