{{- range $kind, $agent := .Values.agents }}
{{- if or (int $agent.replicas) (int $agent.maxReplicas) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-agent-{{ $kind }}
  labels: {{- include "coord.labels" $ | nindent 4 }}
spec:
  {{- if not (int $agent.maxReplicas) }}
  replicas: {{ $agent.replicas }}
  {{- end }}
  # No surge, since a new pod needs the GPU that an old one holds.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels: {{- include "coord.labels" $ | nindent 6 }}
      app.kubernetes.io/component: agent-{{ $kind }}
  template:
    metadata:
      labels: {{- include "coord.labels" $ | nindent 8 }}
        app.kubernetes.io/component: agent-{{ $kind }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # SIGTERM drains an agent.
      terminationGracePeriodSeconds: {{ $.Values.drainSeconds }}
      securityContext: {{- include "coord.unprivileged" $ | nindent 8 }}
        supplementalGroups: {{ toJson ($agent.supplementalGroups | default list) }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      nodeSelector: {{ toJson ($agent.nodeSelector | default dict) }}
      tolerations: {{ toJson ($agent.tolerations | default list) }}
      containers:
        - name: agent
          {{- include "coord.container" (list $ $agent.image) | nindent 10 }}
          args:
            - agent
            - --token-file=/etc/coord/token
            - --data-dir=/var/lib/coord
            - --max-cache={{ $.Values.agentCache }}B
            - --health=0.0.0.0:7462
            {{- with $.Values.site }}
            - --site={{ . }}
            {{- end }}
            {{- range $agent.args }}
            - {{ . | toString | quote }}
            {{- end }}
          resources: {{ toJson (merge (deepCopy ($agent.resources | default dict)) (dict "requests" (dict "ephemeral-storage" $.Values.agentCache))) }}
          volumeMounts:
            - {name: token, mountPath: /etc/coord, readOnly: true}
            - {name: cache, mountPath: /var/lib/coord}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # Naming the key makes the pod wait until the coordinator has written it.
        - {name: token, secret: {secretName: {{ $.Release.Name }}-agent, items: [{key: token, path: token}]}}
        # The agent limits its cache itself. A sizeLimit would evict the pod while a result waits for its upload.
        - {name: cache, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
{{- end }}
{{- end }}
