#!/bin/sh
# Runs a command over the model NIC. libmlx5 is preloaded too, so that libibverbs looks for no provider of the machine's.
folder=$(cd "$(dirname "$0")/../model-nic" && pwd) || exit
export LD_LIBRARY_PATH="$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" LD_PRELOAD="libmodel-nic.so libmlx5.so.1"
export SYSFS_PATH="$folder/sys" PEAL_TEST_MLX5="${PEAL_TEST_MLX5:-mlx5_0}"
exec env "$@"
