{{- if include "ibexporter.wanted" (list $ "PodMonitor" .Values.podMonitor.enabled) -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "ibexporter.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "ibexporter.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "ibexporter.selector" . | nindent 6 }}
  # IBExporterDown looks for "ibexporter" in the job's name.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: replace, targetLabel: cluster, replacement: {{ .Values.cluster | quote }}}
        # These would describe the exporter's pod, push aside the workload's `pod`, and change at each upgrade.
        - {action: labeldrop, regex: pod|namespace|container|endpoint}
{{- end }}
