# A standby coordinator closes connections, and clients retry until they reach the leader.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "coord.labels" . | nindent 4 }}
spec:
  selector: {{- include "coord.labels" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 7460, targetPort: grpc}
    - {name: http, port: 7461, targetPort: http}
{{- with .Values.external.type }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-external
  labels: {{- include "coord.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.external.annotations }}
spec:
  type: {{ . }}
  # Preserves an agent's source address, which its peers connect to.
  externalTrafficPolicy: Local
  selector: {{- include "coord.labels" $ | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - name: grpc
      port: {{ $.Values.external.port }}
      targetPort: grpc
      {{- with $.Values.external.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- end }}
