{{- /* One pod of a role at a time, so that a worker has peers to hand its cache to. */}}
{{- $roles := include "hearth.members" . | fromJsonArray }}
{{- range $role := ternary (append $roles "etcd") $roles (empty .Values.etcd.endpoints) }}
{{- $it := dict "root" $ "role" $role }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "hearth.selector" $it | nindent 6 }}
{{- end }}
