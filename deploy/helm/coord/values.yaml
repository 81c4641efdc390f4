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

# Renting GPUs from Vast.ai or RunPod. It needs `external.address`.
renting:
  # US dollars an hour, for all rentals together. Empty turns renting off.
  limit: ""
  # A Secret with VAST_API_KEY, RUNPOD_API_KEY or both.
  secret: ""
  # A public image. The default is agent-cuda from `image`.
  image: ""
  # The user tokens that may spend, beside admins.
  users: []

# Lets agents share files and use NCCL and RCCL (unencrypted) across pods. Leave empty on an untrusted pod network.
site: kubernetes

# How the agents of a kind with `maxReplicas` are scaled, on the metric coord_devices_wanted.
autoscaling:
  # `keda` needs KEDA 2.14 or newer, which reads the metric from the coordinator.
  # `hpa` needs an adapter that serves it as an external metric, and the feature gate HPAScaleToZero for `replicas: 0`.
  mode: keda
  # How long agents stay after the queue has stopped needing them. A new pod downloads its models again.
  idleSeconds: 300

# One Deployment for each kind whose `replicas` or `maxReplicas` is above 0. With `maxReplicas`, the number of pods follows the
# queue, from `replicas` up to that. A kind that you add needs a `vendor`, of nvidia, amd or cpu, to be scaled.
agents:
  nvidia:
    replicas: 1
    maxReplicas: 0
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
    maxReplicas: 0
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
    maxReplicas: 0
    image: agent-cpu
    resources:
      requests: {cpu: "1", memory: 4Gi}
    args: [--device, cpu]

# Each agent requests this much of its node's disk.
agentCache: 50Gi
# Time to leave a job between two steps, and to deliver a checkpoint.
drainSeconds: 300
