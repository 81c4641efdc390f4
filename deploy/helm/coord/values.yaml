image:
  # Where you have pushed what `make images` builds.
  repository: coord
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Environment variables for every pod, such as COORD_LOG_FORMAT or OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

coordinator:
  # More than one needs `etcd.urls` and `blobs.url`.
  replicas: 1
  maxStore: 180GiB
  # Unused with etcd.
  volume:
    size: 200Gi
    storageClass: ""
  # With etcd, what the coordinator requests of its node's disk: 20 GiB of cached blobs, and the uploads in progress.
  localStorage: 40Gi
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

etcd:
  urls: []
  # A Secret with ca.crt, tls.crt and tls.key.
  tlsSecret: ""

blobs:
  # s3://BUCKET/PREFIX
  url: ""
  # A Secret with the AWS_* variables.
  secret: ""

# A Service for agents and users outside the cluster. An Ingress cannot work, since TLS must end at the coordinator.
external:
  # LoadBalancer or NodePort; none if empty.
  type: ""
  port: 7460
  nodePort: null
  # The HOST:PORT that external clients connect to. Tokens include it.
  address: ""
  annotations: {}

# Lets agents share files and use NCCL and RCCL (unencrypted) across pods. Leave empty on an untrusted pod network.
site: kubernetes

# One Deployment for each kind whose `replicas` is above 0.
agents:
  nvidia:
    replicas: 1
    image: agent-cuda
    resources:
      requests: {cpu: "1", memory: 8Gi}
      limits: {nvidia.com/gpu: 1}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
    nodeSelector: {}
    runtimeClassName: ""
    args: []
  amd:
    replicas: 0
    image: agent-rocm
    resources:
      requests: {cpu: "1", memory: 8Gi}
      limits: {amd.com/gpu: 1}
    tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]
    nodeSelector: {}
    # The numbers of the nodes' `video` and `render` groups, which own /dev/kfd.
    supplementalGroups: [44, 109]
    args: []
  cpu:
    replicas: 0
    image: agent-cpu
    resources:
      requests: {cpu: "1", memory: 4Gi}
    args: [--device, cpu]

# Each agent requests this much of its node's disk.
agentCache: 50Gi
# Time to leave a job between two steps, and to deliver a checkpoint.
drainSeconds: 300
