{{- /* `helm test`: two turns through the Service, of which the second must hit the cache. */}}
{{- define "hearth.testScript" -}}
set -eu
hearth status
export HEARTH_API_KEY="$(printf '%s\n' "$TENANT_KEYS" | head -n 1)"
first='Say what a hearth is, what it is made of, where in a house it stands, who sits by it, and why.'
turns=$(printf '%s %s\nAnd a chimney?\n' "$first" "$first" | hearth chat --json --max-tokens 8)
printf '%s\n' "$turns"
printf '%s\n' "$turns" | tail -n 1 | grep -q '"cached_tokens":[1-9]'
{{- end }}
{{- $key := dict "name" (include "hearth.credentialsSecret" .) "key" (printf "api-key-%s" (first .Values.tenants).name) }}
{{- $env := list (dict "name" "TENANT_KEYS" "valueFrom" (dict "secretKeyRef" $key)) }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "hearth.metadata" (dict "root" . "role" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- $command := list "sh" "-c" (include "hearth.testScript" .) }}
  {{- include "hearth.clientPod" (dict "root" . "command" $command "env" $env) | nindent 2 }}
