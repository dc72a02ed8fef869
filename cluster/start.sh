#!/usr/bin/env bash
# Starts Ray on this node, ending any that runs here already. Usage: start.sh head|worker [RAY_START_OPTION...]
set -euo pipefail
. ~/coded-exec/cluster/env.sh
role=$1
shift

case $role in
head) options=(--head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config="$HOME/ray_bootstrap_config.yaml") ;;
worker) options=(--address="$RAY_HEAD_IP:6379") ;;
esac
# On a host with several networks, Ray must use the address at which the launcher reached it.
read -r _ _ address _ <<<"$SSH_CONNECTION"

ulimit -n "$(ulimit -Hn)"
ray stop --force
ray start "${options[@]}" --node-ip-address="$address" --labels="role=$role" "$@"
