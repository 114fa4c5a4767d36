# A Ray cluster on AWS: a small head, and spot workers that scale from zero and back. docs/cluster.md has each step.
#
# First create the firewall and the roles from cloud/aws.yaml. Then make the four edits marked EDIT:
#   1. the region    2. the machine image    3. the security group's id    4. the bucket
# Run `ray up cluster.yaml` from this folder. Repeating it sends changed code to every node, and restarts Ray.
#
# At its largest it needs these EC2 quotas, in vCPUs: 80 of G and VT spot, 32 of standard spot, 4 of standard on-demand.
cluster_name: raybat  # cloud/aws.yaml lets the head end only workers of this name, so change both or neither
max_workers: 7
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2  # EDIT 1
  cache_stopped_nodes: false  # stopped machines would go on paying for their disks

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the job's driver, and never a trial
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: raybat-head}
      <<: &machine
        ImageId: ami-EDIT  # EDIT 2: Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04), driver 580 or later
        # Without a group of our own, Ray opens SSH to the world, whatever else this file says.
        SecurityGroupIds: [sg-EDIT]  # EDIT 3: the stack's output
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
  one_gpu:
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config: &worker
      <<: *machine
      InstanceType: g5.2xlarge  # an A10G; g6.2xlarge has an L4
      IamInstanceProfile: {Name: raybat-worker}
      InstanceMarketOptions: {MarketType: spot}  # delete this line for on-demand machines
      BlockDeviceMappings:  # each worker copies the store, and DFDC's is about 270 GB
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3, Throughput: 250, Encrypted: true}}
  four_gpus:  # holds four trials, or one DDP trial
    max_workers: 1
    resources: {CPU: 48, GPU: 4}
    node_config: {<<: *worker, InstanceType: g5.12xlarge}
  cpu:
    max_workers: 2
    resources: {CPU: 16}
    labels: {raybat/work: prepare}  # videos are prepared here alone, so that starts no GPU
    node_config: {<<: *worker, InstanceType: c6i.4xlarge}

# Ray reads and hashes all that a mount holds, whatever is excluded. So the checkout, with .venv and data, is not one.
file_mounts:
  ~/raybat/raybat: raybat
  ~/raybat/jobs: jobs
  ~/raybat/search_spaces: search_spaces
  ~/raybat/examples: examples
  ~/raybat/cloud: cloud
  ~/raybat/pyproject.toml: pyproject.toml
  ~/raybat/README.md: README.md
  ~/raybat/LICENSE: LICENSE
rsync_exclude: [__pycache__]

setup_commands:
  # The head has the workers' image, so an old driver stops `ray up` before any GPU is paid for.
  - >-
    driver=$(modinfo -F version nvidia 2>/dev/null); [ -z "$driver" ] || [ "${driver%%.*}" -ge 580 ] ||
    { echo "This image has NVIDIA driver $driver, and torch needs 580. Choose a newer ImageId."; false; }
  # Triton compiles C at its first launch. A new machine's own updates may hold apt's lock.
  - >-
    dpkg -s gcc libc6-dev python3-venv >/dev/null 2>&1 || { sudo apt-get update;
    sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y gcc libc6-dev python3-venv; }
  # The image's own Python is too old. uv fetches one, with the headers that Triton needs.
  - python3 -m venv ~/.uv && ~/.uv/bin/pip install --quiet uv==0.14.1 && ~/.uv/bin/uv python install --no-bin 3.14
  - PYTHON=$(~/.uv/bin/uv python find --system 3.14) sh ~/raybat/cloud/install.sh
  - |  # EDIT 4: the bucket
    cat > ~/.raybat_env <<'END'
    export RAYBAT_STORAGE=s3://EDIT/runs
    export PATH=$HOME/raybat/.venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
    END
  - grep -q raybat_env ~/.bashrc || echo '. ~/.raybat_env' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# A submitted job runs in the folder where Ray started, with its environment. The dashboard and the job server listen
# on loopback, and are reached through the tunnel that `ray dashboard cluster.yaml` opens. `ray stop` is for a second `ray up`.
head_start_ray_commands:
  - . ~/.raybat_env && ray stop
  - >-
    . ~/.raybat_env && cd ~/raybat && ulimit -n "$(ulimit -Hn)" &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - . ~/.raybat_env && ray stop
  - . ~/.raybat_env && cd ~/raybat && ulimit -n "$(ulimit -Hn)" && ray start --address=$RAY_HEAD_IP:6379
