# Hosts of your own. Set the addresses, the user and the key, then from the repository's root:
#   ray up cluster/on-premises.yaml
# docs/deploying.md has the rest.
cluster_name: coded-exec
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12, 192.0.2.13]

auth:
  ssh_user: ubuntu
  # Ray copies this key to the head, so make one for this cluster alone.
  ssh_private_key: ~/.ssh/coded-exec

file_mounts:
  ~/coded-exec/cluster: ./cluster
  ~/coded-exec/dist: ./dist
  ~/coded-exec/experiments: ./experiments
  ~/coded-exec/workloads: ./workloads
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - bash ~/coded-exec/cluster/setup.sh
head_start_ray_commands:
  - bash ~/coded-exec/cluster/start.sh head
worker_start_ray_commands:
  - bash ~/coded-exec/cluster/start.sh worker
