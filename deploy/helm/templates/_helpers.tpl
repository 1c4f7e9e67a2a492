{{- define "ibexporter.name" -}}
{{ contains "ibexporter" .Release.Name | ternary .Release.Name (print .Release.Name "-ibexporter") }}
{{- end }}

{{- define "ibexporter.selector" -}}
app.kubernetes.io/name: ibexporter
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ibexporter.labels" -}}
{{ include "ibexporter.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "ibexporter.image" -}}
{{- $repository := required "set image.repository to the image that you built from deploy/Containerfile" .Values.image.repository -}}
image: "{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Not empty if a kind of the Prometheus Operator's is to be made. Takes (list $ KIND ENABLED). */}}
{{- define "ibexporter.wanted" -}}
{{- $enabled := index . 2 | toString -}}
{{- if not (has $enabled (list "auto" "true" "false")) -}}
{{- fail (printf "%s.enabled must be auto, true or false" (index . 1 | untitle)) -}}
{{- end -}}
{{- $installed := (first .).Capabilities.APIVersions.Has (print "monitoring.coreos.com/v1/" (index . 1)) -}}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") $installed) }}yes{{ end -}}
{{- end }}
