# For `serve deploy serve.yaml`, on a cluster whose nodes have mitoray. Set `model` first.
proxy_location: HeadOnly
http_options:
  # On any other address, the service answers only if MITORAY_TOKEN is set on the nodes.
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: mitoray
    import_path: mitoray.serving:app
    args:
      model: s3://YOUR_BUCKET/run  # or an absolute path on the head
      max_requests: 48
    # Each half scales by itself. On GPU nodes, give both num_gpus: 0.5.
    deployments:
      - name: segmentation
        ray_actor_options: {num_cpus: 2, num_gpus: 0}
        autoscaling_config: {min_replicas: 1, max_replicas: 4}
      - name: classification
        ray_actor_options: {num_cpus: 2, num_gpus: 0}
        autoscaling_config: {min_replicas: 1, max_replicas: 4}
