{{/*
Each role's config file. Settings go there and not into variables, since Hearth refuses a key that
it does not know, and `hearth doctor` finds them. JSON's strings and arrays are TOML's too.
*/}}

{{- define "hearth.config" -}}
{{- $values := .root.Values -}}
{{- $any := include "hearth.anyAddress" .root -}}
listen = "{{ $any }}:7000"
metrics = "{{ $any }}:9090"
cluster_secret_file = "/etc/hearth/cluster/secret"
cluster_tls_ca = "/etc/hearth/cluster/ca.crt"
cluster_tls_cert = "/etc/hearth/cluster/tls.crt"
cluster_tls_key = "/etc/hearth/cluster/tls.key"
etcd = {{ include "hearth.etcdEndpoints" .root }}
{{- if $values.etcd.tlsSecret }}
etcd_ca = "/etc/hearth/etcd/ca.crt"
etcd_cert = "/etc/hearth/etcd/tls.crt"
etcd_key = "/etc/hearth/etcd/tls.key"
{{- end }}
log_format = {{ toJson $values.telemetry.logFormat }}
{{- with $values.telemetry.otlpEndpoint }}
otlp_endpoint = {{ toJson . }}
trace_ratio = {{ $values.telemetry.traceRatio }}
{{- end }}
{{- if has .role (list "gateway" "prefill" "decode") }}
model = {{ toJson $values.model.name }}
{{- with $values.model.servedName }}
served_name = {{ toJson . }}
{{- end }}
{{- end }}
{{- if eq .role "gateway" }}
{{ include "hearth.gatewayConfig" .root }}
{{- else if eq .role "scheduler" }}
{{ include "hearth.schedulerConfig" $values.scheduler }}
{{- else }}
{{ include "hearth.workerConfig" . }}
{{- end }}
{{- with $values.extraConfig }}
{{ replace "\r\n" "\n" . | trimPrefix "\ufeff" }}
{{- end }}
{{- end }}

{{- define "hearth.etcdEndpoints" -}}
{{- $endpoints := .Values.etcd.endpoints -}}
{{- if not $endpoints -}}
{{- $etcd := dict "root" . "role" "etcd" -}}
{{- $endpoints = list -}}
{{- range until (int .Values.etcd.replicas) -}}
{{- $url := printf "https://%s-%d.%s:2379" (include "hearth.roleName" $etcd) . (include "hearth.domain" $etcd) -}}
{{- $endpoints = append $endpoints $url -}}
{{- end -}}
{{- end -}}
{{- toJson $endpoints -}}
{{- end }}

{{- define "hearth.gatewayConfig" -}}
http = "{{ include "hearth.anyAddress" . }}:8080"
grpc = "{{ include "hearth.anyAddress" . }}:50051"
data_dir = "/var/lib/hearth"
tenants_file = "/etc/hearth/tenants/tenants.toml"
{{- if .Values.gateway.tls.enabled }}
tls_cert = "/etc/hearth/tls/tls.crt"
tls_key = "/etc/hearth/tls/tls.key"
{{- end }}
{{- end }}

{{- define "hearth.schedulerConfig" -}}
disaggregate = {{ toJson .disaggregate }}
{{- with .ttftTarget }}
ttft_target = {{ toJson . }}
{{- end }}
{{- with .interTokenTarget }}
inter_token_target = {{ toJson . }}
{{- end }}
{{- end }}

{{- define "hearth.workerConfig" -}}
{{- $values := .root.Values -}}
{{- $pool := get $values .role -}}
role = {{ toJson .role }}
transfer_listen = "{{ include "hearth.anyAddress" .root }}:7001"
dram = {{ quote $pool.dram }}
nvme = {{ quote $pool.nvme.size }}
{{- $drives := list }}
{{- range until (int (max $pool.nvme.claims 1)) }}
{{- $drives = append $drives (printf "/var/lib/hearth/nvme-%d" .) }}
{{- end }}
nvme_dir = {{ toJson $drives }}
{{- with $pool.nvme.writeRate }}
nvme_write_rate = {{ quote . }}
{{- end }}
{{- if ne .role "store" }}
engine = {{ toJson $values.engine }}
{{- if eq $values.engine "candle" }}
device = {{ ternary "cuda:0" "cpu" $values.gpu.enabled | toJson }}
{{- end }}
{{- with $pool.hbm }}
hbm = {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "hearth.tenantsFile" -}}
operator_keys_file = "/etc/hearth/tenants/operator-key"
{{- range .Values.tenants }}

[[tenant]]
name = {{ toJson .name }}
api_keys_file = "/etc/hearth/tenants/api-key-{{ .name }}"
{{- with .poolBytes }}
pool_bytes = {{ quote . }}
{{- end }}
{{- if hasKey . "pinBytes" }}
pin_bytes = {{ quote .pinBytes }}
{{- end }}
{{- with .requestsPerMinute }}
requests_per_minute = {{ int64 . }}
{{- end }}
{{- with .requestBurst }}
request_burst = {{ int64 . }}
{{- end }}
{{- end }}
{{- end }}
