{{- $name := include "ibexporter.name" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ibexporter.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ibexporter.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- include "ibexporter.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ toYaml .Values.config | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: daemon
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # Port counters are visible only in the host's network namespace.
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      serviceAccountName: {{ $name }}
      # Only the daemon gets the token, from the volume `api`.
      automountServiceAccountToken: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}{{ dict $key . | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      containers:
        - name: daemon
          {{- include "ibexporter.image" . | nindent 10 }}
          args:
            - --config.file=/etc/ibexporter/config.yml
            - --web.listen-address=:{{ .Values.port }}
            - --path.sysfs=/host/sys
            - --path.socket=/run/ibexporter/ibexporter.sock
            - --path.inspector=/run/ibexporter/inspector.sock
            {{- if .Values.umad.enabled }}
            - --path.umad=/run/ibexporter/umad.sock
            {{- end }}
            {{- with .Values.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
          # Nodes are busy, and a restart loses the jobs' counters, so the probes are patient.
          startupProbe:
            httpGet: {path: /-/healthy, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /-/ready, port: metrics}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /-/healthy, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources: {{- toYaml .Values.resources.daemon | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: api, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: config, mountPath: /etc/ibexporter, readOnly: true}
            - {name: sys, mountPath: /host/sys, readOnly: true, mountPropagation: HostToContainer}
            - {name: run, mountPath: /run/ibexporter}
        - name: inspector
          {{- include "ibexporter.image" . | nindent 10 }}
          args: [inspector, --path.inspector=/run/ibexporter/inspector.sock]
          resources: {{- toYaml .Values.resources.inspector | nindent 12 }}
          securityContext:
            # Kubernetes gives added capabilities only to root. The group lets the daemon reach the socket.
            runAsUser: 0
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # SYS_ADMIN is for the sockets inside each pod's network namespace.
            capabilities: {drop: [ALL], add: [DAC_READ_SEARCH, SYS_PTRACE, SYS_ADMIN]}
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: run, mountPath: /run/ibexporter}
        {{- if .Values.umad.enabled }}
        - name: umad
          {{- include "ibexporter.image" . | nindent 10 }}
          args: [umad, --path.umad=/run/ibexporter/umad.sock, --path.sysfs=/host/sys]
          resources: {{- toYaml .Values.resources.umad | nindent 12 }}
          securityContext:
            # Short of a device plugin, only a privileged container may open a device.
            privileged: true
            runAsUser: 0
            runAsGroup: 65534
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: devices, mountPath: /dev/infiniband}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: run, mountPath: /run/ibexporter}
        {{- end }}
      volumes:
        - name: api
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: sys, hostPath: {path: /sys}}
        - {name: pod-logs, hostPath: {path: /var/log/pods}}
        - {name: run, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- if .Values.umad.enabled }}
        - {name: devices, hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}}
        {{- end }}
