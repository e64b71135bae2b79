{{/*
What the pods have in common. None has a CPU limit, since throttling would show in every stream.
Memory is requested in full, since the pool touches all of its own at once.
*/}}

{{- define "hearth.podSecurity" -}}
automountServiceAccountToken: false
# Their variables, such as HEARTH_PORT, would read as settings.
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* With "lockMemory", the container may lock any amount. */}}
{{- define "hearth.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if .lockMemory }}
    add: [IPC_LOCK]
    {{- end }}
{{- end }}

{{/* Where a role's pods may run. "gpu" adds the GPUs' own nodes and tolerations. */}}
{{- define "hearth.placement" -}}
{{- $own := get .root.Values .role -}}
{{- $gpu := .gpu | default dict -}}
nodeSelector: {{ merge (dict) ($own.nodeSelector | default dict) ($gpu.nodeSelector | default dict) | toJson }}
tolerations: {{ concat ($own.tolerations | default list) ($gpu.tolerations | default list) | default list | toJson }}
{{- with $own.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- with $own.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $gpu.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "hearth.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "hearth.selector" . | nindent 8 }}
{{- end }}

{{/* Takes a role's values. */}}
{{- define "hearth.resources" -}}
{{- $memory := include "hearth.quantity" (list .memory) -}}
resources:
  requests: {cpu: {{ quote .cpu }}, memory: {{ $memory }}}
  limits: {memory: {{ $memory }}}
{{- end }}

{{/* Takes a "name", a "size" and a "storageClass". */}}
{{- define "hearth.claim" -}}
metadata:
  name: {{ .name }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ include "hearth.quantity" (list .size) }}
{{- end }}

{{/* A member's pods are replaced when its config changes, and not otherwise. */}}
{{- define "hearth.memberMetadata" -}}
labels:
  {{- include "hearth.selector" . | nindent 2 }}
annotations:
  checksum/config: {{ include "hearth.config" . | sha256sum }}
  {{- with (get .root.Values .role).podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* /healthz answers from the start, also while a model loads, so no startup probe is needed. */}}
{{- define "hearth.probes" -}}
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
{{- end }}

{{- define "hearth.memberEnv" -}}
- name: HEARTH_CONFIG
  value: /etc/hearth/config/hearth.toml
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- with .root.Values.telemetry.logFilter }}
- name: HEARTH_LOG
  value: {{ quote . }}
{{- end }}
{{- with (get .root.Values .role).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "hearth.memberMounts" -}}
- {name: config, mountPath: /etc/hearth/config, readOnly: true}
- {name: cluster, mountPath: /etc/hearth/cluster, readOnly: true}
{{- if .Values.etcd.tlsSecret }}
- {name: etcd-tls, mountPath: /etc/hearth/etcd, readOnly: true}
{{- end }}
- {name: tmp, mountPath: /tmp}
{{- end }}

{{/* Of the credentials, these pods get only the cluster secret. */}}
{{- define "hearth.memberVolumes" -}}
- name: config
  configMap:
    name: {{ include "hearth.roleName" . }}
- name: cluster
  projected:
    defaultMode: 0440
    sources:
      - secret:
          name: {{ include "hearth.credentialsSecret" .root | quote }}
          items:
            - {key: cluster-secret, path: secret}
      - secret:
          name: {{ include "hearth.clusterTlsSecret" .root | quote }}
          items:
            {{- include "hearth.certificateItems" true | nindent 12 }}
{{- with .root.Values.etcd.tlsSecret }}
- name: etcd-tls
  secret:
    secretName: {{ quote . }}
    defaultMode: 0440
{{- end }}
- name: tmp
  emptyDir: {}
{{- end }}

{{/* No pod gets the key of a CA. Takes whether to include its certificate. */}}
{{- define "hearth.certificateItems" -}}
- {key: tls.crt, path: tls.crt}
- {key: tls.key, path: tls.key}
{{- if . }}
- {key: ca.crt, path: ca.crt}
{{- end }}
{{- end }}

{{- define "hearth.modelEnv" -}}
- name: HOME
  value: /tmp
- name: HF_HOME
  value: /models/huggingface
{{- with .Values.model.tokenSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- end }}

{{- define "hearth.modelVolume" -}}
name: models
{{- with .Values.model.cacheClaim }}
persistentVolumeClaim: {claimName: {{ quote . }}}
{{- else }}
emptyDir: {}
{{- end }}
{{- end }}

{{/* Makes `hearth` commands call the gateway at "host", as the operator. */}}
{{- define "hearth.operatorEnv" -}}
- name: HEARTH_ENDPOINT
  value: {{ include "hearth.scheme" .root }}://{{ .host }}:50051
- name: HEARTH_OPERATOR_KEY
  valueFrom: {secretKeyRef: {name: {{ include "hearth.credentialsSecret" .root | quote }}, key: operator-key}}
{{- if include "hearth.hasPrivateCa" .root }}
- name: HEARTH_TLS_CA
  value: /etc/hearth/tls/ca.crt
{{- end }}
{{- if and .root.Values.gateway.tls.enabled .root.Values.gateway.tls.existingSecret }}
- name: HEARTH_TLS_NAME
  value: {{ first .root.Values.gateway.tls.hosts | quote }}
{{- end }}
{{- end }}

{{/* A pod that runs "command" once against the gateways, with more variables in "env". */}}
{{- define "hearth.clientPod" -}}
{{- $hasCa := include "hearth.hasPrivateCa" .root -}}
restartPolicy: Never
{{ include "hearth.podSecurity" .root }}
{{ include "hearth.placement" (dict "root" .root "role" "gateway") }}
containers:
  - name: hearth
    image: {{ include "hearth.image" .root | quote }}
    imagePullPolicy: {{ .root.Values.image.pullPolicy }}
    command: {{ toJson .command }}
    env:
      {{- include "hearth.operatorEnv" (dict "root" .root "host" (include "hearth.serviceHost" .root)) | nindent 6 }}
      {{- with .env }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    {{- include "hearth.resources" (dict "cpu" "50m" "memory" "128Mi") | nindent 4 }}
    {{- include "hearth.containerSecurity" dict | nindent 4 }}
    {{- if $hasCa }}
    volumeMounts:
      - {name: tls, mountPath: /etc/hearth/tls, readOnly: true}
volumes:
  - name: tls
    secret:
      secretName: {{ include "hearth.gatewayTlsSecret" .root | quote }}
      items:
        - {key: ca.crt, path: ca.crt}
    {{- end }}
{{- end }}
