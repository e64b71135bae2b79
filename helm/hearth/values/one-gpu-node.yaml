# One node with a GPU of up to 80 GB, 128 GiB of memory and 600 GiB of local disk. One worker does
# both phases of a turn. With more GPUs, raise decode.replicas and prefill.replicas.

gateway:
  replicas: 1
  # The node may be the only one, so every pod may run on it.
  tolerations: &gpu-node
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule

scheduler:
  replicas: 1
  tolerations: *gpu-node

prefill:
  replicas: 0

decode:
  replicas: 1
  nvme:
    size: 500Gi

etcd:
  replicas: 1
  tolerations: *gpu-node
