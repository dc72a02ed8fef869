# Google Compute Engine. This file is checked offline and has never been run on GCP.
# Fill in each REPLACE, then from the repository's root:
#   ray up cluster/gcp.yaml
# docs/deploying.md has the rest.
cluster_name: coded-exec
auth_mode: token
max_workers: 11

provider:
  type: gcp
  region: us-west1
  availability_zone: us-west1-a
  project_id: REPLACE  # best a project of its own: Ray gives the head broad roles in it

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      <<: &machine
        machineType: n2-standard-4
        disks:
          - boot: true
            autoDelete: true
            type: PERSISTENT
            initializeParams:
              diskSizeGb: 50
              sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
        networkInterfaces:
          # A subnet that admits SSH from your address, and everything from itself. The default one admits SSH from anywhere.
          - subnetwork: regions/us-west1/subnetworks/REPLACE
            accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
  worker:
    min_workers: 3
    max_workers: 3
    resources: {}
    node_config:
      <<: *machine
  # Cheaper hosts that may be taken away. None starts until work waits for CPUs, as with Cluster(workers=(4, 44)).
  spot:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      <<: *machine
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE}

file_mounts:
  ~/coded-exec/cluster: ./cluster
  ~/coded-exec/dist: ./dist
  ~/coded-exec/experiments: ./experiments
  ~/coded-exec/workloads: ./workloads
rsync_exclude: ["**/__pycache__"]

initialization_commands:
  - cloud-init status --wait || true
  - sudo apt-get update -q && sudo apt-get install -qy -o DPkg::Lock::Timeout=300 python3-venv
setup_commands:
  - bash ~/coded-exec/cluster/setup.sh
head_setup_commands:
  - ~/coded-exec/venv/bin/pip install --quiet "google-api-python-client>=2.100,<3" cryptography
head_start_ray_commands:
  - bash ~/coded-exec/cluster/start.sh head
worker_start_ray_commands:
  - bash ~/coded-exec/cluster/start.sh worker
