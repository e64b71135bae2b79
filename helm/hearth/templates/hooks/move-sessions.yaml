{{- /*
Rendered only for an upgrade that removes a gateway which has run, so that no other depends on the
gateways being up. If the sessions cannot be moved, the upgrade fails and removes none.
*/}}
{{- $staying := int .Values.gateway.replicas }}
{{- $name := include "hearth.roleName" (dict "root" . "role" "gateway") }}
{{- $live := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $removesOne := false }}
{{- range untilStep $staying (dig "spec" "replicas" 0 $live | int) 1 }}
{{- if dig "status" "podIP" "" (lookup "v1" "Pod" $.Release.Namespace (printf "%s-%d" $name .)) }}
{{- $removesOne = true }}
{{- end }}
{{- end }}
{{- if and $removesOne .Values.gateway.moveSessions }}
{{- $it := dict "root" . "role" "move-sessions" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "hearth.selector" $it | nindent 8 }}
    spec:
      {{- $command := list "hearth" "drain" (printf "--keep-gateways=%d" $staying) }}
      {{- include "hearth.clientPod" (dict "root" . "command" $command) | nindent 6 }}
{{- end }}
