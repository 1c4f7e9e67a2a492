{{- if include "ibexporter.wanted" (list $ "PrometheusRule" .Values.prometheusRule.enabled) }}
{{- range $part := list "recording" "alerts" }}
{{- /* Never through `tpl`: the braces in these files are Prometheus's own. */}}
{{- $rules := $.Files.Get (printf "files/%s.yml" $part) | required "the chart's links to the rule files are broken" }}
{{- with $.Values.prometheusRule.grafanaUrl }}
{{- $rules = replace "grafana: http://localhost:3000" (print "grafana: " (trimSuffix "/" . | quote)) $rules }}
{{- end }}
{{- with $.Values.prometheusRule.manualUrl }}
{{- $rules = replace "manual: file:///usr/share/doc/ibexporter" (print "manual: " (trimSuffix "/" . | quote)) $rules }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "ibexporter.name" $ }}-{{ $part }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "ibexporter.labels" $ | nindent 4 }}
    {{- with $.Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- $rules | nindent 2 }}
{{- end }}
{{- end }}
