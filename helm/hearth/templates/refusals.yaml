{{- /* Renders nothing. It refuses the combinations that the schema cannot see, all in one message. */}}
{{- $values := .Values }}
{{- $wrong := list }}

{{- $pools := include "hearth.pools" . | fromJsonArray }}
{{- if not (has "decode" $pools) }}
{{- $wrong = append $wrong "decode.replicas is 0, and only decode workers write replies" }}
{{- end }}
{{- if and (eq $values.scheduler.disaggregate "always") (not (has "prefill" $pools)) }}
{{- $wrong = append $wrong "scheduler.disaggregate is always, and prefill.replicas is 0" }}
{{- end }}
{{- if and (eq $values.scheduler.disaggregate "never") (has "prefill" $pools) }}
{{- $wrong = append $wrong "scheduler.disaggregate is never, so prefill workers would idle: set prefill.replicas to 0" }}
{{- end }}
{{- if and (eq $values.engine "sim") $values.gpu.enabled }}
{{- $wrong = append $wrong "engine sim uses no GPU: set gpu.enabled to false" }}
{{- end }}

{{- range $role := $pools }}
{{- $pool := get $values $role }}
{{- $nvme := $pool.nvme }}
{{- $dram := include "hearth.bytes" $pool.dram | int64 }}
{{- if lt $dram 67108864 }}
{{- $wrong = append $wrong (printf "%s.dram is %v, and must be at least 64Mi" $role $pool.dram) }}
{{- end }}
{{- if $pool.hbm }}
{{- if not (and $values.gpu.enabled (eq $values.engine "candle")) }}
{{- $wrong = append $wrong (printf "%s.hbm needs gpu.enabled and engine candle" $role) }}
{{- else if le $dram (include "hearth.bytes" $pool.hbm | int64) }}
{{- $wrong = append $wrong (printf "%s.dram (%v) must be above %s.hbm (%v), of which it holds a copy" $role $pool.dram $role $pool.hbm) }}
{{- end }}
{{- end }}
{{- if and (gt (int $pool.gpus) 1) (ne $values.engine "vllm") }}
{{- $wrong = append $wrong (printf "%s.gpus above 1 needs engine vllm: for more workers, raise %s.replicas" $role $role) }}
{{- end }}
{{- if $nvme.claims }}
{{- $share := div (include "hearth.diskBytes" $nvme) $nvme.claims }}
{{- if lt (include "hearth.bytes" $nvme.claimSize | int64) $share }}
{{- $wrong = append $wrong (printf "%s.nvme.claimSize must be at least %s, for its share of %s.nvme.size and the index" $role (include "hearth.quantity" (list $share)) $role) }}
{{- end }}
{{- else if or $nvme.storageClass (ne (include "hearth.bytes" $nvme.claimSize) "0") }}
{{- $wrong = append $wrong (printf "%s.nvme.storageClass and %s.nvme.claimSize need %s.nvme.claims" $role $role $role) }}
{{- end }}
{{- with $pool.autoscaling }}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
{{- $wrong = append $wrong (printf "%s.autoscaling.minReplicas is above %s.autoscaling.maxReplicas" $role $role) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and (hasPrefix "/" $values.model.name) (not (and $values.model.cacheClaim (hasPrefix "/models" $values.model.name))) }}
{{- $wrong = append $wrong "model.name is a folder, so it must be under /models, where model.cacheClaim is mounted" }}
{{- end }}
{{- if and (not $values.rdma.enabled) (or $values.rdma.devices $values.rdma.networks) }}
{{- $wrong = append $wrong "rdma.devices and rdma.networks need rdma.enabled" }}
{{- end }}
{{- if and $values.ingress.enabled (not $values.ingress.host) }}
{{- $wrong = append $wrong "ingress.enabled needs ingress.host" }}
{{- end }}
{{- with $values.gateway.tls }}
{{- if and .existingSecret (not .enabled) }}
{{- $wrong = append $wrong "gateway.tls.existingSecret needs gateway.tls.enabled" }}
{{- else if and .existingSecret (not .hosts) }}
{{- $wrong = append $wrong "gateway.tls.existingSecret needs a name that it is valid for in gateway.tls.hosts" }}
{{- end }}
{{- end }}

{{- /* Helm deletes a Secret of its own as soon as the chart stops rendering it. */}}
{{- $generated := list }}
{{- range list "credentials" "cluster-tls" "gateway-tls" }}
{{- $generated = append $generated (include "hearth.roleName" (dict "root" $ "role" .)) }}
{{- end }}
{{- range $key, $section := dict "credentials" $values.credentials "clusterTls" $values.clusterTls "gateway.tls" $values.gateway.tls }}
{{- $name := $section.existingSecret }}
{{- if has $name $generated }}
{{- $notes := dig "metadata" "annotations" dict (lookup "v1" "Secret" $.Release.Namespace $name) }}
{{- if and (eq (get $notes "meta.helm.sh/release-name") $.Release.Name) (ne (get $notes "helm.sh/resource-policy") "keep") }}
{{- $wrong = append $wrong (printf "%s.existingSecret is this release's own, which the upgrade would delete: first run kubectl --namespace %s annotate secret %s helm.sh/resource-policy=keep" $key $.Release.Namespace $name) }}
{{- end }}
{{- end }}
{{- end }}

{{- $names := list }}
{{- range $index, $tenant := $values.tenants }}
{{- if has .name $names }}
{{- $wrong = append $wrong (printf "tenants[%d].name repeats %s" $index .name) }}
{{- end }}
{{- $names = append $names .name }}
{{- if and .poolBytes .pinBytes (gt (include "hearth.bytes" .pinBytes | int64) (include "hearth.bytes" .poolBytes | int64)) }}
{{- $wrong = append $wrong (printf "tenants[%d].pinBytes is above its poolBytes" $index) }}
{{- end }}
{{- if and .requestBurst (not .requestsPerMinute) }}
{{- $wrong = append $wrong (printf "tenants[%d].requestBurst needs requestsPerMinute" $index) }}
{{- end }}
{{- end }}

{{- $overHttps := contains "https://" (join "," $values.etcd.endpoints) }}
{{- if and $values.etcd.tlsSecret (not $overHttps) }}
{{- $wrong = append $wrong "etcd.tlsSecret needs https URLs in etcd.endpoints" }}
{{- else if and $overHttps (not $values.etcd.tlsSecret) (not $values.clusterTls.existingSecret) }}
{{- $wrong = append $wrong "etcd.endpoints over https need etcd.tlsSecret" }}
{{- end }}
{{- if not $values.etcd.endpoints }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (include "hearth.roleName" (dict "root" . "role" "etcd")) }}
{{- if ne (int .spec.replicas) (int $values.etcd.replicas) }}
{{- $wrong = append $wrong (printf "etcd.replicas was installed as %v, and cannot change" .spec.replicas) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Kubernetes would refuse these in mid-upgrade, and name no key. */}}
{{- $volumes := dict "gateway" (list "gateway.sessions" 1 $values.gateway.sessions.size $values.gateway.sessions.storageClass) }}
{{- if not $values.etcd.endpoints }}
{{- $_ := set $volumes "etcd" (list "etcd.volume" 1 $values.etcd.volume.size $values.etcd.volume.storageClass) }}
{{- end }}
{{- range $role := $pools }}
{{- $nvme := (get $values $role).nvme }}
{{- $_ := set $volumes $role (list (printf "%s.nvme" $role) $nvme.claims $nvme.claimSize $nvme.storageClass) }}
{{- end }}
{{- range $role, $wanted := $volumes }}
{{- with lookup "apps/v1" "StatefulSet" $.Release.Namespace (include "hearth.roleName" (dict "root" $ "role" $role)) }}
{{- $claims := .spec.volumeClaimTemplates | default list }}
{{- $changed := ne (len $claims) (int (index $wanted 1)) }}
{{- range $claims }}
{{- $resized := ne (include "hearth.quantity" (list .spec.resources.requests.storage)) (include "hearth.quantity" (list (index $wanted 2))) }}
{{- $changed = or $changed $resized (ne (.spec.storageClassName | default "") (index $wanted 3)) }}
{{- end }}
{{- if $changed }}
{{- $wrong = append $wrong (printf "%s changes the claims of a StatefulSet: first run kubectl --namespace %s delete statefulset %s --cascade=orphan" (first $wanted) $.Release.Namespace .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}

{{- if $wrong }}
{{- fail (printf "these values cannot work:\n- %s" (join "\n- " $wrong)) }}
{{- end }}
