{{- $scaling := .Values.autoscaling }}
{{- if not (has $scaling.mode (list "keda" "hpa")) }}{{ fail "autoscaling.mode is keda or hpa" }}{{ end }}
{{- range $kind, $agent := .Values.agents }}
{{- if int $agent.maxReplicas }}
{{- if gt (int $agent.replicas) (int $agent.maxReplicas) }}{{ fail (printf "agents.%s.replicas is above its maxReplicas" $kind) }}{{ end }}
{{- if not (has ($agent.vendor | default $kind) (list "nvidia" "amd" "cpu")) }}{{ fail (printf "agents.%s.vendor must be nvidia, amd or cpu" $kind) }}{{ end }}
{{- $name := printf "%s-agent-%s" $.Release.Name $kind }}
{{- $limits := dig "resources" "limits" dict $agent }}
{{- $devicesPerPod := get $limits "nvidia.com/gpu" | default (get $limits "amd.com/gpu") | default 1 | toString }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" (min 3600 $scaling.idleSeconds)) }}
{{- if eq $scaling.mode "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ $name }}
  labels: {{- include "coord.labels" $ | nindent 4 }}
spec:
  secretTargetRef: [{parameter: token, name: {{ $.Release.Name }}-admin, key: token}]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "coord.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ int $agent.replicas }}
  maxReplicaCount: {{ int $agent.maxReplicas }}
  pollingInterval: 10
  cooldownPeriod: {{ int $scaling.idleSeconds }}
  advanced: {horizontalPodAutoscalerConfig: {behavior: {{ toJson $behavior }}}}
  triggers:
    - type: metrics-api
      authenticationRef: {name: {{ $name }}}
      metadata:
        url: http://{{ $.Release.Name }}.{{ $.Release.Namespace }}.svc:7461/metrics
        format: prometheus
        valueLocation: 'coord_devices_wanted{pool="{{ $name }}"}'
        targetValue: {{ quote $devicesPerPod }}
        authMode: bearer
{{- else }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "coord.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int $agent.replicas }}
  maxReplicas: {{ int $agent.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: External
      external:
        metric: {name: coord_devices_wanted, selector: {matchLabels: {pool: {{ $name }}}}}
        target: {type: AverageValue, averageValue: {{ quote $devicesPerPod }}}
{{- end }}
{{- end }}
{{- end }}
