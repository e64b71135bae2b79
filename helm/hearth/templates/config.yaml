{{- range $role := include "hearth.members" . | fromJsonArray }}
{{- $it := dict "root" $ "role" $role }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
data:
  hearth.toml: |
    {{- include "hearth.config" $it | nindent 4 }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hearth.metadata" (dict "root" . "role" "tenants") | nindent 2 }}
data:
  tenants.toml: |
    {{- include "hearth.tenantsFile" . | nindent 4 }}
