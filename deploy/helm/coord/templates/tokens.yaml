{{- $name := .Release.Name }}
# The coordinator fills in these two Secrets, since a token holds its CA's fingerprint. It can access no others.
{{- range list "admin" "agent" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-{{ . }}
  labels: {{- include "coord.labels" $ | nindent 4 }}
---
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "coord.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "coord.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}-admin, {{ $name }}-agent]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "coord.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-coordinator}
subjects: [{kind: ServiceAccount, name: {{ $name }}-coordinator, namespace: {{ .Release.Namespace }}}]
