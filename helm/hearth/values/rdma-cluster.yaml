# Several nodes of 80 GB GPUs on InfiniBand, and two stores. It needs:
#   - an RDMA device plugin that offers rdma/hca (on RoCE, rdma.networks too);
#   - a namespace at the privileged Pod Security level, or rdma.lockMemory: false;
#   - a StorageClass local-nvme, with volumes of at least 3 Ti that bind to their first consumer;
#   - a ReadWriteMany claim, hearth-models;
#   - the Prometheus operator, and an adapter that serves its metrics to the autoscalers.

model:
  name: Qwen/Qwen3-14B
  cacheClaim: hearth-models

rdma:
  enabled: true

gateway:
  replicas: 3

prefill:
  dram: 160Gi
  nvme: &one-drive
    size: 2.5Ti
    claims: 1
    claimSize: 3Ti
    storageClass: local-nvme
  autoscaling:
    enabled: true
    minReplicas: 4
    maxReplicas: 8

decode:
  dram: 160Gi
  nvme: *one-drive
  autoscaling:
    enabled: true
    minReplicas: 8
    maxReplicas: 24

store:
  replicas: 2
  dram: 400Gi
  nvme:
    size: 10Ti
    claims: 4
    claimSize: 3Ti
    storageClass: local-nvme

serviceMonitor:
  enabled: true
