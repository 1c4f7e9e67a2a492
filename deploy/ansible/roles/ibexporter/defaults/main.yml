---
# The .deb or .rpm on the control machine, as `make deb` or `make rpm` builds it.
ibexporter_package: ""
# The contents of /etc/ibexporter/config.yml.
ibexporter_config: {}
# Further flags, such as --web.config.file=/etc/ibexporter/web.yml.
ibexporter_options: []
# This grants more privilege: see docs/how-to.md.
ibexporter_network_namespaces: false
