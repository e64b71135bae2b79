{{- $gateway := dict "root" . "role" "gateway" "name" (include "hearth.name" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "hearth.metadata" $gateway | nindent 2 }}
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "hearth.selector" $gateway | nindent 4 }}
  ports:
    - name: {{ include "hearth.scheme" . }}
      appProtocol: {{ include "hearth.scheme" . }}
      port: 8080
      targetPort: http
    - name: grpc
      appProtocol: {{ ternary "tls" "kubernetes.io/h2c" .Values.gateway.tls.enabled }}
      port: 50051
      targetPort: grpc

{{- /* One for each role names its pods, ready or not, for their peers and for Prometheus. */}}
{{- $roles := include "hearth.members" . | fromJsonArray }}
{{- range $role := ternary (append $roles "etcd") $roles (empty .Values.etcd.endpoints) }}
{{- $it := dict "root" $ "role" $role }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "hearth.selector" $it | nindent 4 }}
  ports:
    {{- if eq $role "etcd" }}
    - {name: etcd, port: 2379}
    - {name: etcd-peer, port: 2380}
    {{- else }}
    - {name: internal, port: 7000}
    - {name: metrics, port: 9090}
    {{- end }}
{{- end }}
