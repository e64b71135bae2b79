{{- /*
A Secret with a CA of its own, and a certificate for "hosts". An upgrade keeps both. If the hosts
change, the same CA signs a new certificate, so whoever trusted the old one trusts that too.
*/}}
{{- define "hearth.certificate" }}
{{- $name := include "hearth.roleName" . }}
{{- $live := lookup "v1" "Secret" .root.Release.Namespace $name }}
{{- $data := $live.data | default dict }}
{{- $hosts := join "," .hosts }}
{{- if ne $hosts (dig "metadata" "annotations" "hearth/hosts" "" $live) }}
{{- $ca := "" }}
{{- if hasKey $data "ca.key" }}
{{- $ca = buildCustomCert (get $data "ca.crt") (get $data "ca.key") }}
{{- else }}
{{- $ca = genCA $name 3650 }}
{{- end }}
{{- $signed := genSignedCert "hearth" .addresses .hosts 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "hearth.metadata" . | nindent 2 }}
  annotations:
    hearth/hosts: {{ quote $hosts }}
type: kubernetes.io/tls
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}

{{- if not .Values.clusterTls.existingSecret }}
{{- /* Members check the name `hearth` whatever address they call. etcd is checked by its host. */}}
{{- $hosts := list "hearth" (printf "*.%s" (include "hearth.domain" (dict "root" . "role" "etcd"))) }}
{{- include "hearth.certificate" (dict "root" . "role" "cluster-tls" "hosts" $hosts "addresses" list) }}
{{- end }}

{{- if and .Values.gateway.tls.enabled (not .Values.gateway.tls.existingSecret) }}
{{- $name := include "hearth.name" . }}
{{- $service := include "hearth.serviceHost" . }}
{{- $hosts := list $name (trimSuffix ".svc" $service) $service (printf "%s.cluster.local" $service) "localhost" }}
{{- $hosts = concat $hosts .Values.gateway.tls.hosts }}
{{- include "hearth.certificate" (dict "root" . "role" "gateway-tls" "hosts" $hosts "addresses" (list "127.0.0.1" "::1")) }}
{{- end }}
