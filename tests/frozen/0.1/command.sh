#!/usr/bin/env bash
# Each option of the command, and the fields of its JSON. Usage: command.sh PEAL
set -euo pipefail
peal=$1

has() {
    local text=$1 part
    for part in "${@:2}"; do
        [[ $text == *"$part"* ]] || { echo "no $part in: $text" && exit 1; }
    done
}

has "$("$peal" --version)" peal
has "$("$peal" info)" mapped loopback tcp verbs mlx5
has "$("$peal" info --json)" '"version"' '"settings"' '"paths"' '"features"' '"name"' '"available"' '"detail"' '"remedy"'
has "$(PEAL_CHANNELS=3 PEAL_LOG=error "$peal" info --settings)" PEAL_CHANNELS=3
has "$("$peal" info --help)" --self-test
has "$("$peal" demo --device cpu --path mapped)" mapped

options=(--device cpu --listen 127.0.0.1 --unmapped --json)
coproc waiting { PEAL_MLX5=no PEAL_VERBS=no exec "$peal" bench "${options[@]}" 2>/dev/null; }
other_side=$!
trap 'kill "$other_side" 2>/dev/null || true' EXIT
read -r line <&"${waiting[0]}"
has "$line" '"ticket"'
rows=$("$peal" bench "$(cut -d'"' -f4 <<<"$line")" "${options[@]}" --sizes 8,7K --seconds 0.01)
has "$rows" '"bytes":7168' '"path":"tcp"' '"latency_us"' '"p50"' '"p99"' '"puts_per_second"'
wait "$other_side"
echo passed
