image:
  repository: ""  # required: where you pushed the image built from deploy/Containerfile
  tag: ""  # the chart's appVersion if empty
  pullPolicy: IfNotPresent
  pullSecrets: []  # such as [{name: registry}]

# The `cluster` label, by which rules and dashboards keep clusters apart.
cluster: kubernetes

# The daemon's configuration file, with the keys of deploy/config.yml. A change rolls the pods.
config: {}
extraArgs: []  # for the daemon, such as [--log.level=debug]
port: 10415  # on each node's own network

rbac:
  # Lets the daemon list and watch pods. Without that, each pod is a job of its own.
  create: true

umad:
  # Reads InfiniBand's counters per lane, in a third container that is privileged. RoCE does not need it.
  enabled: false

# `auto` makes these two only where the Prometheus Operator's CRDs are installed. Or say true or false.
podMonitor:
  enabled: auto
  labels: {}  # what your Prometheus selects by, such as {release: kube-prometheus-stack}
  interval: 15s  # evaluate rules at least as often
prometheusRule:
  enabled: auto
  labels: {}
  # For the links in alerts: where your people reach Grafana, and this project's docs/ folder.
  grafanaUrl: ""
  manualUrl: ""

dashboards:
  enabled: true
  namespace: ""  # the release's if empty
  labels:
    grafana_dashboard: "1"  # what Grafana's sidecar looks for
  annotations: {}

resources:
  daemon:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 512Mi}
  inspector:
    requests: {cpu: 5m, memory: 24Mi}
    limits: {memory: 256Mi}
  umad:
    requests: {cpu: 5m, memory: 24Mi}
    limits: {memory: 128Mi}

maxUnavailable: 10%  # of the nodes, during an upgrade
priorityClassName: ""
podAnnotations: {}
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
