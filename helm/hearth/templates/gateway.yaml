{{- $it := dict "root" . "role" "gateway" }}
{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  serviceName: {{ include "hearth.roleName" $it }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "hearth.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "hearth.memberMetadata" $it | nindent 6 }}
    spec:
      # The hook's 5 s, 60 s for running turns, and a margin.
      terminationGracePeriodSeconds: 90
      {{- include "hearth.podSecurity" . | nindent 6 }}
      {{- include "hearth.placement" $it | nindent 6 }}
      {{- include "hearth.spread" $it | nindent 6 }}
      containers:
        - name: hearth
          image: {{ include "hearth.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # By name: its record outlives the pod, whose address may go to another.
          command: [hearth, gateway, "--advertise=$(POD_NAME).{{ include "hearth.domain" $it }}"]
          env:
            {{- include "hearth.modelEnv" . | nindent 12 }}
            {{- include "hearth.operatorEnv" (dict "root" . "host" "localhost") | nindent 12 }}
            {{- include "hearth.memberEnv" $it | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
            - {name: internal, containerPort: 7000}
            - {name: metrics, containerPort: 9090}
          lifecycle:
            # It refuses new turns from SIGTERM on, so first let the Service stop sending them.
            preStop:
              exec: {command: [sleep, "5"]}
          {{- include "hearth.probes" . | nindent 10 }}
          {{- include "hearth.resources" $gateway | nindent 10 }}
          {{- include "hearth.containerSecurity" dict | nindent 10 }}
          volumeMounts:
            {{- include "hearth.memberMounts" . | nindent 12 }}
            - {name: tenants, mountPath: /etc/hearth/tenants, readOnly: true}
            {{- if $gateway.tls.enabled }}
            - {name: tls, mountPath: /etc/hearth/tls, readOnly: true}
            {{- end }}
            - {name: models, mountPath: /models}
            - {name: sessions, mountPath: /var/lib/hearth}
      volumes:
        {{- include "hearth.memberVolumes" $it | nindent 8 }}
        - {{ include "hearth.modelVolume" . | indent 10 | trim }}
        # One volume, so that a new tenant and its key arrive together.
        - name: tenants
          projected:
            defaultMode: 0440
            sources:
              - configMap:
                  name: {{ include "hearth.name" . }}-tenants
              - secret:
                  name: {{ include "hearth.credentialsSecret" . | quote }}
        {{- if $gateway.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ include "hearth.gatewayTlsSecret" . | quote }}
            defaultMode: 0440
            items:
              {{- include "hearth.certificateItems" (include "hearth.hasPrivateCa" .) | nindent 14 }}
        {{- end }}
  volumeClaimTemplates:
    - {{ include "hearth.claim" (merge (dict "name" "sessions") $gateway.sessions) | indent 6 | trim }}
