# A trial on any cluster, kind and minikube included: a small model, no GPU, and 5 GiB of memory.
# Clients use plain HTTP, so reach it by port-forwarding.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

gpu:
  enabled: false

gateway:
  replicas: 1
  cpu: 100m
  memory: 1Gi
  sessions:
    size: 1Gi
  tls:
    enabled: false

scheduler:
  replicas: 1
  cpu: 50m
  memory: 256Mi

prefill: &worker
  cpu: 250m
  dram: 512Mi
  overhead: 1Gi
  nvme:
    size: 1Gi

decode: *worker

etcd:
  replicas: 1
  memory: 128Mi
  volume:
    size: 1Gi
