{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "hearth.metadata" (dict "root" . "role" "monitoring" "name" (include "hearth.name" .)) | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "hearth.releaseSelector" . | nindent 6 }}
  jobLabel: app.kubernetes.io/name
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # The dashboard and the alerts tell releases apart by namespace and release.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_service_label_app_kubernetes_io_instance]
          targetLabel: release
        - action: replace
          sourceLabels: [__meta_kubernetes_service_label_app_kubernetes_io_component]
          targetLabel: component
{{- end }}
