{{- if .Values.dashboards.enabled }}
{{- /* One each: `kubectl apply` copies an object into an annotation, which holds 256 KiB. */}}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ibexporter.name" $ }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace }}
  labels:
    {{- include "ibexporter.labels" $ | nindent 4 }}
    {{- range $key, $value := $.Values.dashboards.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
  {{- with $.Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  # The sidecar puts everyone's dashboards in one folder, by this name.
  ibexporter-{{ base $path }}: | {{- $.Files.Get $path | nindent 4 }}
{{- end }}
{{- end }}
