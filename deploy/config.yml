# Every key is optional, and these are the defaults.

devices:
  include: ".*"  # regular expressions, matched against the whole name
  exclude: ""

sampling:
  traffic_seconds: 1  # the two byte counters; down to 0.1 for finer peaks
  counters_seconds: 15  # other counters that have moved lately
  quiet_counters_seconds: 60  # those that have not
  queue_pairs_per_second: 200  # queried at most, over all devices; 0 turns it off

jobs:
  labels: []  # any of user, account and name
  cgroup_patterns: []
  pod_logs: /var/log/pods

peers:
  subnets: []
  name_templates: []
  service_ports: []

exempt:
  users: []
  jobs: []
  directory: ""
  everything: false

kubernetes:  # where to watch this node's pods; in a pod, nothing needs setting
  url: ""
  node: ""
  token_file: /var/run/secrets/kubernetes.io/serviceaccount/token
  ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt

prometheus:  # for `report`, `jobs` and the epilog; the daemon does not use it
  url: ""
  cluster: ""
  tenant: ""
  ca_file: ""
  cert_file: ""
  key_file: ""
  username: ""
  password_file: ""
  bearer_token_file: ""
