{{- /* Only what comes in is limited: pods fetch models, and may call an etcd or a collector elsewhere. */}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "hearth.metadata" (dict "root" . "role" "network" "name" (include "hearth.name" .)) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "hearth.releaseSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "hearth.releaseSelector" . | nindent 14 }}
    - ports: [{port: 8080}, {port: 50051}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: 9090}]
      {{- with .Values.networkPolicy.monitors }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
