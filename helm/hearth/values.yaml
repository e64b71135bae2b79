# Two GPUs serve Qwen3-8B: one prefills and one decodes. values/ has other starting points, and
# docs/kubernetes.md explains the rest. Sizes are written 256Mi, 20Gi or 20GB, and 0 means none.

image:
  # `make image` and `make image-cuda` build these. Push them where your nodes can pull.
  repository: hearth
  # The default is the chart's appVersion.
  tag: ""
  # For workers with a GPU. The default is the tag with -cuda after it.
  cudaTag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

model:
  # A Hugging Face name, or a folder under /models in cacheClaim.
  name: Qwen/Qwen3-8B
  # What clients call it. The default is the name.
  servedName: ""
  # A claim that gateways and workers all mount at /models, so that a model is fetched once.
  # Without one each pod fetches its own copy.
  cacheClaim: ""
  # A Secret whose key `token` is a Hugging Face token.
  tokenSecret: ""

# What computes the model: candle (built in), vllm, or sim (a simulation, for load tests).
engine: candle

# With `engine: vllm`, each prefill and decode pod also runs a vLLM server, which gets its GPUs.
vllm:
  # `make image-vllm` builds it. The default is image.repository, with -vllm after the tag.
  image: ""
  # For each server. Its memory limit is memory plus sharedMemory, the size of its /dev/shm.
  cpu: 8
  memory: 32Gi
  sharedMemory: 8Gi
  extraArgs: []

# For prefill and decode workers.
gpu:
  enabled: true
  resource: nvidia.com/gpu
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule

# For all workers, stores included.
rdma:
  enabled: false
  # As your device plugin names it.
  resource: rdma/hca
  # Which to use, such as [mlx5_0, mlx5_2]. The default is all active ones.
  devices: []
  # Multus networks. RoCE needs one, for an address on the device.
  networks: []
  # Adds IPC_LOCK, which the baseline and restricted Pod Security levels forbid. Turn it off if the
  # nodes' container runtime sets no memlock limit.
  lockMemory: true

# Each gets a generated key, and may have quotas: poolBytes, pinBytes, requestsPerMinute and
# requestBurst. A change restarts nothing.
tenants:
  - name: default

credentials:
  # In place of generated ones: a Secret with cluster-secret, operator-key, and api-key-NAME for
  # each tenant.
  existingSecret: ""

# Mutual TLS between the members, and with the bundled etcd.
clusterTls:
  # In place of a generated certificate: a Secret with ca.crt, tls.crt and tls.key.
  existingSecret: ""

gateway:
  replicas: 2
  cpu: 2
  memory: 4Gi
  # Each gateway's volume for gRPC sessions. It outlives the release.
  sessions:
    size: 20Gi
    storageClass: ""
  # Before an upgrade removes a gateway, move its sessions to those that stay.
  moveSessions: true
  tls:
    enabled: true
    # More names for the generated certificate.
    hosts: []
    # In place of it: a Secret with tls.crt and tls.key. List a name that it is valid for in hosts.
    existingSecret: ""
    # Whether that Secret also has a ca.crt, which clients need.
    privateCa: false
  service:
    type: ClusterIP
    annotations: {}
  # Every role takes these.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  extraEnv: []

scheduler:
  replicas: 2
  cpu: 1
  memory: 4Gi
  # When a prefill worker computes the prompt: auto, always or never.
  disaggregate: auto
  # Such as 2.5s and 50ms. A turn that would miss one gets a retryable refusal.
  ttftTarget: ""
  interTokenTarget: ""

# With none, decode workers compute their own prompts.
prefill:
  replicas: 1
  # For each worker. Only vLLM can use more than one.
  gpus: 1
  cpu: 4
  # KV on the GPU. The default is what the weights leave.
  hbm: ""
  # KV in host memory. It holds a copy of what is on the GPU, so it must be larger.
  dram: 96Gi
  # The memory limit is dram, this, and 1/1024 of nvme.size. On a CPU this holds the weights too.
  overhead: 8Gi
  nvme:
    # KV on disk, over all drives.
    size: 0
    # With none, the tier is an emptyDir on the node's own disk, and goes with its pod.
    claims: 0
    claimSize: 0
    storageClass: ""
    # The most bytes written in a second.
    writeRate: ""
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # Seconds of prompts that wait for each worker.
    target: 1

decode:
  replicas: 1
  gpus: 1
  cpu: 4
  hbm: ""
  dram: 96Gi
  overhead: 8Gi
  nvme:
    size: 0
    claims: 0
    claimSize: 0
    storageClass: ""
    writeRate: ""
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # The share of each worker's KV that its running turns need.
    target: 0.7

# Workers without a model, which lend their memory and disks.
store:
  replicas: 0
  cpu: 4
  dram: 64Gi
  overhead: 2Gi
  nvme:
    size: 0
    claims: 0
    claimSize: 0
    storageClass: ""
    writeRate: ""

etcd:
  # The client URLs of your own. With any, the bundled one is left out.
  endpoints: []
  # For your own over https: a Secret with ca.crt, tls.crt and tls.key.
  tlsSecret: ""
  image: registry.k8s.io/etcd:3.5.21-0
  # 1, 3 or 5. It cannot change once installed.
  replicas: 3
  cpu: 100m
  memory: 512Mi
  volume:
    size: 4Gi
    storageClass: ""

# The HTTP APIs under /v1.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# Only the release's own pods reach its internal ports.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the gateways, and read the metrics. With none, anyone may.
  clients: []
  monitors: []

# Needs the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

telemetry:
  logFormat: json
  # Such as debug, or warn,hearth_worker=debug.
  logFilter: ""
  # An OTLP/gRPC collector, such as http://collector:4317. Without one no trace is sent.
  otlpEndpoint: ""
  traceRatio: 1

# The family of the pods' first address: IPv4 or IPv6.
ipFamily: IPv4

# For every pod. Where the platform chooses the ids, set those three to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Otherwise each mount would open the private data folders to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

# TOML to add to every role's config file, such as [prices] or [[global_prefix]].
extraConfig: ""
