{{/*
The vLLM server beside a worker. It listens only on the pod's loopback, so it has no probe: the
worker is ready once vLLM answers it. The two share a network namespace, and so the pool's memory.
*/}}
{{- define "hearth.vllmContainer" -}}
{{- $values := .root.Values -}}
{{- $gpus := (get $values .role).gpus -}}
{{- $memory := include "hearth.quantity" (list $values.vllm.memory $values.vllm.sharedMemory) -}}
name: vllm
image: {{ $values.vllm.image | default (printf "%s-vllm" (include "hearth.image" .root)) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
command: [vllm, serve, {{ quote $values.model.name }}]
args:
  - --host=127.0.0.1
  - --port=8000
  - --tensor-parallel-size={{ $gpus }}
  - --block-size=32
  - --disable-hybrid-kv-cache-manager
  - --scheduling-policy=priority
  - '--structured-outputs-config={"backend": "guidance"}'
  - >-
    --kv-events-config={"enable_kv_cache_events": true,
    "endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5558"}
  - >-
    --kv-transfer-config={"kv_connector": "HearthConnector",
    "kv_connector_module_path": "hearthkv.vllm", "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {"address": "127.0.0.1:7001"}}
  {{- range $values.vllm.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  {{- include "hearth.modelEnv" .root | nindent 2 }}
  - name: HEARTH_CLUSTER_SECRET_FILE
    value: /etc/hearth/cluster/secret
  - name: VLLM_NO_USAGE_STATS
    value: "1"
  # PyTorch asks for the user's name, and the image does not know this one.
  - name: USER
    value: hearth
  {{- with (get $values .role).extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
lifecycle:
  # Both containers are stopped at once, and the worker needs vLLM while it drains.
  preStop:
    exec: {command: [sleep, "25"]}
resources:
  requests:
    cpu: {{ quote $values.vllm.cpu }}
    memory: {{ $memory }}
  limits:
    memory: {{ $memory }}
    {{- if $values.gpu.enabled }}
    {{ $values.gpu.resource }}: {{ $gpus }}
    {{- end }}
{{ include "hearth.containerSecurity" dict }}
volumeMounts:
  - {name: cluster, mountPath: /etc/hearth/cluster, readOnly: true}
  - {name: models, mountPath: /models}
  - {name: shared-memory, mountPath: /dev/shm}
  - {name: tmp, mountPath: /tmp}
{{- end }}
