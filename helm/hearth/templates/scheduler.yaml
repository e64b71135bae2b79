{{- $it := dict "root" . "role" "scheduler" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hearth.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "hearth.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "hearth.memberMetadata" $it | nindent 6 }}
    spec:
      {{- include "hearth.podSecurity" . | nindent 6 }}
      {{- include "hearth.placement" $it | nindent 6 }}
      {{- include "hearth.spread" $it | nindent 6 }}
      containers:
        - name: hearth
          image: {{ include "hearth.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [hearth, scheduler, --advertise=$(POD_IP)]
          env:
            {{- include "hearth.memberEnv" $it | nindent 12 }}
          ports:
            - {name: internal, containerPort: 7000}
            - {name: metrics, containerPort: 9090}
          {{- include "hearth.probes" . | nindent 10 }}
          {{- include "hearth.resources" .Values.scheduler | nindent 10 }}
          {{- include "hearth.containerSecurity" dict | nindent 10 }}
          volumeMounts:
            {{- include "hearth.memberMounts" . | nindent 12 }}
      volumes:
        {{- include "hearth.memberVolumes" $it | nindent 8 }}
