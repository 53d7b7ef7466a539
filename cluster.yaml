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
  image: YOUR_REGISTRY/mitoray:latest
  container_name: mitoray
  run_options: [--env RAY_AUTH_MODE=token, --env RAY_USAGE_STATS_ENABLED=0]

available_node_types:
  head:
    # The head runs the command and the search, and leaves the work to the others.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      <<: &node
        ImageId: YOUR_AMI_WITH_DOCKER_AND_NVIDIA_DRIVER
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
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      <<: *node
head_node_type: head

# Make the token with 'ray get-auth-token --generate'.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
cluster_synced_files: []

setup_commands: []
head_setup_commands: [pip install boto3]
head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
