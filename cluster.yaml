# An autoscaling GPU cluster on AWS. Replace each value in capitals, as docs/cluster.md describes.
cluster_name: mitoray
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # No node has a public address. Run 'ray up' from inside the VPC, or through its VPN.
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/YOUR_KEY.pem

docker:
  image: YOUR_ECR_REGISTRY/mitoray:latest
  container_name: mitoray
  run_options: [--env RAY_AUTH_MODE=token, --env RAY_USAGE_STATS_ENABLED=0]
  # Ray adds only NVIDIA's runtime, which shows a container no GPU without this.
  worker_run_options: [--env NVIDIA_VISIBLE_DEVICES=all]

# These run on each new machine, before it pulls the image.
initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2
    | docker login --username AWS --password-stdin YOUR_ECR_REGISTRY

available_node_types:
  head:
    # The head runs the command and the search, and leaves the work to the others.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      <<: &node
        ImageId: YOUR_AMI
        KeyName: YOUR_KEY
        IamInstanceProfile: {Name: YOUR_PROFILE}
        # Given a group, Ray does not make its own, which would open SSH to the world.
        NetworkInterfaces:
          - DeviceIndex: 0
            AssociatePublicIpAddress: false
            SubnetId: YOUR_PRIVATE_SUBNET
            Groups: [YOUR_SECURITY_GROUP]
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 4
    # mitoray sizes its workers by these, so they must match the instance.
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      <<: *node
head_node_type: head

# Make the token with 'ray get-auth-token --generate'.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
cluster_synced_files: []

# The image has all that Ray needs, boto3 too. Ray's default commands would install over it.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
