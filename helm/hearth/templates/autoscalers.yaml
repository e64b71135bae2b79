{{- range $role, $metric := dict "prefill" "hearth_worker_backlog_seconds" "decode" "hearth_worker_kv_utilization" }}
{{- $it := dict "root" $ "role" $role }}
{{- with (get $.Values $role).autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: {{ include "hearth.roleName" $it }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: {{ $metric }}
        target:
          type: AverageValue
          averageValue: {{ mulf .target 1000 | int }}m
  # A worker takes minutes to start, so one burst adds none. They leave one by one, since each
  # hands its cache to the rest.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
{{- end }}
{{- end }}
{{- end }}
