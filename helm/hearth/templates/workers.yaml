{{- /*
A StatefulSet for each pool: a worker gets its own drives back, and an upgrade needs no spare GPU.
*/}}
{{- range $role := include "hearth.pools" . | fromJsonArray }}
{{- $it := dict "root" $ "role" $role }}
{{- $pool := get $.Values $role }}
{{- $rdma := $.Values.rdma }}
{{- $hasModel := ne $role "store" }}
{{- $hasGpu := and $hasModel $.Values.gpu.enabled }}
{{- $hasVllm := and $hasModel (eq $.Values.engine "vllm") }}
{{- $usesCuda := and $hasGpu (not $hasVllm) }}
{{- $lockMemory := and $rdma.enabled $rdma.lockMemory }}
{{- $memory := include "hearth.quantity" (list $pool.dram $pool.overhead (include "hearth.indexBytes" $pool.nvme)) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
spec:
  {{- if not ($pool.autoscaling).enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  serviceName: {{ include "hearth.roleName" $it }}
  podManagementPolicy: Parallel
  # The drives hold tenants' prompts, and nothing that is worth keeping past the release.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  selector:
    matchLabels:
      {{- include "hearth.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "hearth.memberMetadata" $it | nindent 6 }}
        {{- if and $rdma.enabled $rdma.networks }}
        k8s.v1.cni.cncf.io/networks: {{ join "," $rdma.networks | quote }}
        {{- end }}
    spec:
      # 20 s to hand over its turns and cache, 5 s to write its blocks, and a margin.
      terminationGracePeriodSeconds: 60
      {{- include "hearth.podSecurity" $ | nindent 6 }}
      {{- include "hearth.placement" (merge (dict "gpu" (ternary $.Values.gpu dict $hasGpu)) $it) | nindent 6 }}
      {{- include "hearth.spread" $it | nindent 6 }}
      containers:
        - name: hearth
          {{- if $usesCuda }}
          image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.cudaTag | default (printf "%s-cuda" (include "hearth.tag" $)) | toString) | quote }}
          {{- else }}
          image: {{ include "hearth.image" $ | quote }}
          {{- end }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command:
            {{- if $lockMemory }}
            # A capability reaches a user other than root only through a file that has it. The
            # loader then drops LD_LIBRARY_PATH, by which some clusters supply the GPU's driver.
            - /usr/local/libexec/setpriv
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - env
            - LD_LIBRARY_PATH=/usr/local/nvidia/lib64
            {{- end }}
            - hearth
            - worker
            - --advertise=$(POD_IP)
          env:
            # The image's own value would override the config's, and is on the read-only root.
            - name: HEARTH_DATA_DIR
              value: /var/lib/hearth/nvme-0
            {{- if $hasModel }}
            {{- include "hearth.modelEnv" $ | nindent 12 }}
            {{- end }}
            {{- if and $rdma.enabled $rdma.devices }}
            - name: HEARTH_RDMA_DEVICES
              value: {{ join "," $rdma.devices | quote }}
            {{- end }}
            {{- include "hearth.memberEnv" $it | nindent 12 }}
          ports:
            - {name: internal, containerPort: 7000}
            - {name: transfer, containerPort: 7001}
            - {name: metrics, containerPort: 9090}
          {{- include "hearth.probes" $ | nindent 10 }}
          resources:
            requests:
              cpu: {{ quote $pool.cpu }}
              memory: {{ $memory }}
              {{- if and $pool.nvme.size (not $pool.nvme.claims) }}
              ephemeral-storage: {{ include "hearth.quantity" (list (include "hearth.diskBytes" $pool.nvme)) }}
              {{- end }}
            limits:
              memory: {{ $memory }}
              {{- if $usesCuda }}
              {{ $.Values.gpu.resource }}: {{ $pool.gpus }}
              {{- end }}
              {{- if $rdma.enabled }}
              {{ $rdma.resource }}: 1
              {{- end }}
          {{- include "hearth.containerSecurity" (dict "lockMemory" $lockMemory) | nindent 10 }}
          volumeMounts:
            {{- include "hearth.memberMounts" $ | nindent 12 }}
            {{- if $hasModel }}
            - {name: models, mountPath: /models}
            {{- end }}
            {{- range until (int (max $pool.nvme.claims 1)) }}
            - {name: nvme-{{ . }}, mountPath: /var/lib/hearth/nvme-{{ . }}}
            {{- end }}
        {{- if $hasVllm }}
        - {{ include "hearth.vllmContainer" $it | indent 10 | trim }}
        {{- end }}
      volumes:
        {{- include "hearth.memberVolumes" $it | nindent 8 }}
        {{- if $hasModel }}
        - {{ include "hearth.modelVolume" $ | indent 10 | trim }}
        {{- end }}
        {{- if $hasVllm }}
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: {{ include "hearth.quantity" (list $.Values.vllm.sharedMemory) }}
        {{- end }}
        {{- if not $pool.nvme.claims }}
        # No sizeLimit: the tier bounds itself, and a limit that is passed evicts the pod.
        - name: nvme-0
          emptyDir: {}
        {{- end }}
  {{- if $pool.nvme.claims }}
  volumeClaimTemplates:
    {{- range until (int $pool.nvme.claims) }}
    {{- $claim := dict "name" (printf "nvme-%d" .) "size" $pool.nvme.claimSize "storageClass" $pool.nvme.storageClass }}
    - {{ include "hearth.claim" $claim | indent 6 | trim }}
    {{- end }}
  {{- end }}
{{- end }}
