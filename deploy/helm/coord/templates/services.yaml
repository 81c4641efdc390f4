# A coordinator that stands by hangs up, and clients call again until they reach the leader.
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
  # Keeps an agent's own address, which its peers dial.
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
