{{- $name := .Release.Name }}
{{- $etcd := .Values.etcd.urls }}
{{- if and (gt (int .Values.coordinator.replicas) 1) (not $etcd) }}{{ fail "several coordinators need etcd.urls" }}{{ end }}
{{- if and $etcd (not .Values.blobs.url) }}{{ fail "etcd.urls needs blobs.url" }}{{ end }}
{{- $rents := and (not (kindIs "invalid" .Values.renting.limit)) (ne (toString .Values.renting.limit) "") }}
{{- if and $rents (not .Values.renting.secret) }}{{ fail "renting.limit needs renting.secret" }}{{ end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "coord.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.coordinator.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "coord.labels" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels: {{- include "coord.labels" . | nindent 8 }}
        app.kubernetes.io/component: coordinator
    spec:
      serviceAccountName: {{ $name }}-coordinator
      # Service links would set COORD_* variables that clash with coord's own.
      enableServiceLinks: false
      securityContext: {{- include "coord.unprivileged" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.coordinator.nodeSelector }}
      tolerations: {{ toJson .Values.coordinator.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "coord.labels" . | nindent 14 }}
              app.kubernetes.io/component: coordinator
      containers:
        - name: coordinator
          {{- include "coord.container" (list . "coordinator") | nindent 10 }}
          args:
            - serve
            - --data-dir=/var/lib/coord
            - --http=0.0.0.0:7461
            - --health=0.0.0.0:7462
            - --kubernetes-secrets={{ $name }}
            - --max-store={{ .Values.coordinator.maxStore }}
            - --advertise={{ $name }}.{{ .Release.Namespace }}.svc:7460{{ with .Values.external.address }},{{ . }}{{ end }}
            {{- range $kind, $agent := .Values.agents }}
            {{- if int $agent.maxReplicas }}
            - --pool={{ $agent.vendor | default $kind }}={{ $name }}-agent-{{ $kind }}
            {{- end }}
            {{- end }}
            {{- if $rents }}
            - --rent-limit={{ .Values.renting.limit }}
            - --rent-image={{ .Values.renting.image | default (include "coord.image" (list . "agent-cuda")) }}
            {{- with .Values.renting.users }}
            - {{ printf "--rent-users=%s" (join "," .) | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.blobs.url }}
            - --blobs={{ . }}
            {{- end }}
            {{- with $etcd }}
            - --etcd={{ join "," . }}
            - --etcd-prefix=/coord/{{ $.Release.Namespace }}/{{ $name }}
            {{- end }}
            {{- if .Values.etcd.tlsSecret }}
            - --etcd-ca=/etc/coord/etcd/ca.crt
            - --etcd-cert=/etc/coord/etcd/tls.crt
            - --etcd-key=/etc/coord/etcd/tls.key
            {{- end }}
          {{- with compact (list .Values.blobs.secret .Values.renting.secret) }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7460}
            - {name: http, containerPort: 7461}
          {{- $disk := ternary (dict "ephemeral-storage" .Values.coordinator.localStorage) (dict) (not (empty $etcd)) }}
          resources: {{ toJson (merge (deepCopy (.Values.coordinator.resources | default dict)) (dict "requests" $disk)) }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/coord}
            - {name: scratch, mountPath: /tmp}
            {{- if .Values.etcd.tlsSecret }}
            - {name: etcd, mountPath: /etc/coord/etcd, readOnly: true}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        {{- if $etcd }}
        - {name: data, emptyDir: {sizeLimit: {{ .Values.coordinator.localStorage }}}}
        {{- end }}
        {{- with .Values.etcd.tlsSecret }}
        - {name: etcd, secret: {secretName: {{ . }}}}
        {{- end }}
  {{- if not $etcd }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.coordinator.volume.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources: {requests: {storage: {{ .Values.coordinator.volume.size }}}}
  {{- end }}
