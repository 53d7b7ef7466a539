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
      # What each replica reserves. On GPU nodes, set gpus to 0.5.
      cpus: 2
      gpus: 0
      # Each half scales by itself. A `deployments` section with an autoscaling_config would
      # replace all of mitoray's scaling settings with Ray's defaults.
      max_replicas: 4
      max_requests: 48
