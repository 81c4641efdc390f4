{{- define "coord.labels" -}}
app.kubernetes.io/name: coord
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "coord.unprivileged" -}}
runAsNonRoot: true
runAsUser: 7460
runAsGroup: 7460
fsGroup: 7460
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* It takes the chart's context and the image's name. */}}
{{- define "coord.image" -}}
{{- $chart := index . 0 -}}
{{ $chart.Values.image.repository }}/{{ index . 1 }}:{{ $chart.Values.image.tag | default $chart.Chart.AppVersion }}
{{- end }}

{{/* Settings shared by every container. It takes the chart's context and the image's name. */}}
{{- define "coord.container" -}}
{{- $chart := index . 0 -}}
image: {{ include "coord.image" . }}
imagePullPolicy: {{ $chart.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
readinessProbe:
  grpc: {port: 7462}
  periodSeconds: 5
livenessProbe:
  grpc: {port: 7462}
  timeoutSeconds: 5
  failureThreshold: 6
{{- with $chart.Values.env }}
env:
  {{- range $name, $value := . }}
  - {name: {{ $name | quote }}, value: {{ $value | toString | quote }}}
  {{- end }}
{{- end }}
{{- end }}
