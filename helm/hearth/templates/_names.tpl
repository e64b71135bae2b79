{{/*
Names, labels and addresses. A template that is about one role takes (dict "root" $ "role" ROLE),
and the role is also the key of its values.
*/}}

{{/* Short enough for a role and a StatefulSet's revision hash to follow it. */}}
{{- define "hearth.name" -}}
{{- $name := ternary .Release.Name (printf "%s-hearth" .Release.Name) (contains "hearth" .Release.Name) -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "hearth.roleName" -}}
{{ include "hearth.name" .root }}-{{ .role }}
{{- end }}

{{/* The domain of a role's pods. Their search path supplies the cluster's own. */}}
{{- define "hearth.domain" -}}
{{ include "hearth.roleName" . }}.{{ .root.Release.Namespace }}.svc
{{- end }}

{{- define "hearth.serviceHost" -}}
{{ include "hearth.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "hearth.releaseSelector" -}}
app.kubernetes.io/name: hearth
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hearth.selector" -}}
{{ include "hearth.releaseSelector" .root }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{/* An object's metadata. Its "name" is the role's, unless one is given. */}}
{{- define "hearth.metadata" -}}
name: {{ .name | default (include "hearth.roleName" .) }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "hearth.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The worker pools in use, as a JSON array. */}}
{{- define "hearth.pools" -}}
{{- $pools := list -}}
{{- range $role := list "prefill" "decode" "store" -}}
{{- $pool := get $.Values $role -}}
{{- if or $pool.replicas ($pool.autoscaling).enabled -}}
{{- $pools = append $pools $role -}}
{{- end -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* The roles in use that are Hearth's own processes. */}}
{{- define "hearth.members" -}}
{{ concat (list "gateway" "scheduler") (include "hearth.pools" . | fromJsonArray) | toJson }}
{{- end }}

{{- define "hearth.tag" -}}
{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "hearth.image" -}}
{{ .Values.image.repository }}:{{ include "hearth.tag" . }}
{{- end }}

{{- define "hearth.credentialsSecret" -}}
{{ .Values.credentials.existingSecret | default (printf "%s-credentials" (include "hearth.name" .)) }}
{{- end }}

{{- define "hearth.clusterTlsSecret" -}}
{{ .Values.clusterTls.existingSecret | default (printf "%s-cluster-tls" (include "hearth.name" .)) }}
{{- end }}

{{- define "hearth.gatewayTlsSecret" -}}
{{ .Values.gateway.tls.existingSecret | default (printf "%s-gateway-tls" (include "hearth.name" .)) }}
{{- end }}

{{/* Not empty if clients need the ca.crt of the gateways' Secret. */}}
{{- define "hearth.hasPrivateCa" -}}
{{- with .Values.gateway.tls -}}
{{- if and .enabled (or .privateCa (not .existingSecret)) }}true{{ end -}}
{{- end -}}
{{- end }}

{{- define "hearth.scheme" -}}
{{ ternary "https" "http" .Values.gateway.tls.enabled }}
{{- end }}

{{- define "hearth.anyAddress" -}}
{{ ternary "[::]" "0.0.0.0" (eq .Values.ipFamily "IPv6") }}
{{- end }}
