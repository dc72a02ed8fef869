# Amazon EC2. This file is checked offline and has never been run on AWS.
# Fill in each REPLACE, then from the repository's root:
#   ray up cluster/aws.yaml
# docs/deploying.md has the rest.
cluster_name: coded-exec
auth_mode: token
max_workers: 11

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a
  cache_stopped_nodes: false  # so that `ray down` leaves no disks to pay for

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      <<: &machine
        InstanceType: m7i.xlarge
        ImageId: ami-REPLACE  # Ubuntu 24.04 for amd64, in this region
        # A group that admits SSH from your address, and everything from itself. Ray's own admits SSH from anywhere.
        SecurityGroupIds: [sg-REPLACE]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 50, VolumeType: gp3, Encrypted: true}
      # A role that may describe, run, tag and terminate instances. Ray's own has all of EC2 and S3.
      IamInstanceProfile: {Name: REPLACE}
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
      InstanceMarketOptions: {MarketType: spot}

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
  - ~/coded-exec/venv/bin/pip install --quiet "boto3>=1.34,<2"
head_start_ray_commands:
  - bash ~/coded-exec/cluster/start.sh head
worker_start_ray_commands:
  - bash ~/coded-exec/cluster/start.sh worker
