# Build the image from deploy/Containerfile, push it to your registry, and name it in both containers.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ibexporter
  labels: &labels
    app.kubernetes.io/name: ibexporter
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      # Port counters are visible only in the host's network namespace.
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      automountServiceAccountToken: false
      tolerations:
        - operator: Exists
      containers:
        - name: daemon
          image: ibexporter:0.1.0
          args:
            - --path.sysfs=/host/sys
            - --path.inspector=/run/ibexporter/inspector.sock
            - --path.socket=/run/ibexporter/ibexporter.sock
          ports:
            - name: metrics
              containerPort: 10415
          readinessProbe:
            httpGet: {path: /-/ready, port: metrics}
          livenessProbe:
            httpGet: {path: /-/healthy, port: metrics}
            initialDelaySeconds: 30
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: sys, mountPath: /host/sys, readOnly: true, mountPropagation: HostToContainer}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: run, mountPath: /run/ibexporter}
        - name: inspector
          image: ibexporter:0.1.0
          args: [inspector, --path.inspector=/run/ibexporter/inspector.sock]
          resources:
            requests: {cpu: 5m, memory: 24Mi}
            limits: {memory: 256Mi}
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
            - {name: run, mountPath: /run/ibexporter}
      volumes:
        - {name: sys, hostPath: {path: /sys}}
        - {name: pod-logs, hostPath: {path: /var/log/pods}}
        - {name: run, emptyDir: {medium: Memory}}
