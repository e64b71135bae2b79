{{- /* An upgrade keeps each key that the cluster has, makes a new tenant's, and drops a removed one's. */}}
{{- if not .Values.credentials.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "hearth.credentialsSecret" .)).data | default dict }}
{{- $keys := list "cluster-secret" "operator-key" }}
{{- range .Values.tenants }}
{{- $keys = append $keys (printf "api-key-%s" .name) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "hearth.metadata" (dict "root" . "role" "credentials") | nindent 2 }}
data:
  {{- range $keys }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
