#!/usr/bin/env bash
# Trains on two hosts, kills one, and resumes. Each host is a network namespace with its own run directory and cache.
# Requires root and iproute2. Usage: scripts/checks/two_hosts.sh [PYTHON]
set -euo pipefail
python=$(realpath --no-symlinks "${1:-.venv/bin/python}")
work_directory=$(mktemp -d)
hosts=("transformer-$$-0" "transformer-$$-1")

kill_host() { ip netns pids "$1" | xargs --no-run-if-empty kill -9; }
remove_hosts() {
  for host in "${hosts[@]}"; do kill_host "$host" && ip netns delete "$host"; done
  rm -r "$work_directory"
}
trap remove_hosts EXIT
trap 'tail -n 20 "$work_directory"/*/log' ERR

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip -n "${hosts[0]}" link add veth0 type veth peer name veth0 netns "${hosts[1]}"
for rank in 0 1; do
  mkdir "$work_directory/$rank"
  ip -n "${hosts[rank]}" address add "192.0.2.$((rank + 1))/24" dev veth0
  ip -n "${hosts[rank]}" link set veth0 up
  ip -n "${hosts[rank]}" link set lo up
done

# Starts torchrun on each host with the run directory $1, and stores the process ids in `pids`.
start_training() {
  pids=()
  for rank in 0 1; do
    (
      cd "$work_directory/$rank"
      GLOO_SOCKET_IFNAME=veth0 OMP_NUM_THREADS=1 TRANSFORMER_CACHE=cache exec timeout 300 ip netns exec "${hosts[rank]}" \
        "$python" -m torch.distributed.run --nnodes 2 --node-rank "$rank" --master-addr 192.0.2.1 --master-port 29500 \
        -m transformer train demo output="$1" model.d_model=32 model.dropout=0.1 train.max_steps=100 \
        train.batch_tokens=400 train.save_every=10 train.device=cpu >>log 2>&1
    ) &
    pids+=($!)
  done
}
wait_for_training() { wait "${pids[0]}" && wait "${pids[1]}"; }

start_training uninterrupted
wait_for_training

start_training killed
checkpoint_path=$work_directory/0/killed/checkpoints/step-000000020.safetensors
until [ -e "$checkpoint_path" ]; do kill -0 "${pids[0]}"; sleep 0.05; done
kill_host "${hosts[1]}"
kill_time=$SECONDS
if wait "${pids[0]}"; then echo "Training finished before rank 1 was killed." && exit 1; fi
echo "Rank 0 exited $((SECONDS - kill_time)) s after rank 1 was killed."

start_training killed
wait_for_training
grep -ao "Resuming from step [0-9]*" "$work_directory/0/log"
cmp "$work_directory"/0/{killed,uninterrupted}/last/model.safetensors
echo "The weights of the resumed run are identical to those of the uninterrupted run."
