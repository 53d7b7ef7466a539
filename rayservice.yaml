# The service on Kubernetes, with KubeRay 1.6 or later. Replace each value in capitals.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: mitoray
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    logging_config: {enable_access_log: false}
    applications:
      - name: mitoray
        import_path: mitoray.serving:app
        args: {model: "s3://YOUR_BUCKET/run", cpus: 3, gpus: 0.5, max_replicas: 4}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_REGISTRY/mitoray:latest
              env: &token
                - name: MITORAY_TOKEN
                  valueFrom:
                    secretKeyRef: {name: YOUR_TOKEN_SECRET, key: token}
              envFrom: &credentials
                - secretRef: {name: YOUR_STORAGE_SECRET}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *token
                envFrom: *credentials
                resources:
                  limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
