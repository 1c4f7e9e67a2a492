apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ibexporter.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ibexporter.labels" . | nindent 4 }}
data:
  config.yml: | {{- toYaml .Values.config | nindent 4 }}
