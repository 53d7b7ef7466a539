# One training run on Kubernetes, with KubeRay 1.6 or later. Replace each value in capitals.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mitoray-train
spec:
  entrypoint: sh /opt/mitoray/jobs/default.sh s3://YOUR_BUCKET/fields --out s3://YOUR_BUCKET/run
  # A repeated command resumes, so a retry loses little.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
              envFrom: &credentials
                - secretRef: {name: YOUR_STORAGE_SECRET}
              resources:
                limits: {cpu: "4", memory: 12Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                resources:
                  limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
