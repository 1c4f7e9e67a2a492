---
galaxy_info:
  author: The ibexporter maintainers
  description: Installs and configures ibexporter
  license: Apache-2.0
  platforms:
    - name: Debian
    - name: Ubuntu
    - name: EL
  min_ansible_version: "2.14"
