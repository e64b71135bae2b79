{{- /* It takes only clients and peers that show the cluster's certificate. */}}
{{- if not .Values.etcd.endpoints }}
{{- $it := dict "root" . "role" "etcd" }}
{{- $name := include "hearth.roleName" $it }}
{{- $domain := include "hearth.domain" $it }}
{{- $any := include "hearth.anyAddress" . }}
{{- $peers := list }}
{{- range until (int .Values.etcd.replicas) }}
{{- $peers = append $peers (printf "%s-%d=https://%s-%d.%s:2380" $name . $name . $domain) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.etcd.replicas }}
  serviceName: {{ $name }}
  # None is ready until most have started.
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  selector:
    matchLabels:
      {{- include "hearth.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "hearth.selector" $it | nindent 8 }}
      annotations: {{ .Values.etcd.podAnnotations | default dict | toJson }}
    spec:
      {{- include "hearth.podSecurity" . | nindent 6 }}
      {{- include "hearth.placement" $it | nindent 6 }}
      {{- include "hearth.spread" $it | nindent 6 }}
      containers:
        - name: etcd
          image: {{ quote .Values.etcd.image }}
          command:
            - etcd
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --auto-compaction-retention=1h
            - --listen-client-urls=https://{{ $any }}:2379
            - --listen-peer-urls=https://{{ $any }}:2380
            - --listen-metrics-urls=http://{{ $any }}:2381
            - --advertise-client-urls=https://$(POD_NAME).{{ $domain }}:2379
            - --initial-advertise-peer-urls=https://$(POD_NAME).{{ $domain }}:2380
            - --initial-cluster={{ join "," $peers }}
            - --initial-cluster-token={{ $domain }}
            - --client-cert-auth
            - --trusted-ca-file=/etc/etcd/ca.crt
            - --cert-file=/etc/etcd/tls.crt
            - --key-file=/etc/etcd/tls.key
            - --peer-client-cert-auth
            - --peer-trusted-ca-file=/etc/etcd/ca.crt
            - --peer-cert-file=/etc/etcd/tls.crt
            - --peer-key-file=/etc/etcd/tls.key
            # Otherwise a peer's address must be found in its certificate by reverse DNS.
            - --experimental-peer-skip-client-san-verification
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with .Values.etcd.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: etcd, containerPort: 2379}
            - {name: etcd-peer, containerPort: 2380}
            - {name: health, containerPort: 2381}
          # No liveness probe: a member that waits for a quorum gains nothing by a restart.
          readinessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- include "hearth.resources" .Values.etcd | nindent 10 }}
          {{- include "hearth.containerSecurity" dict | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: tls, mountPath: /etc/etcd, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ include "hearth.clusterTlsSecret" . | quote }}
            defaultMode: 0440
            items:
              {{- include "hearth.certificateItems" true | nindent 14 }}
  volumeClaimTemplates:
    - {{ include "hearth.claim" (merge (dict "name" "data") .Values.etcd.volume) | indent 6 | trim }}
{{- end }}
