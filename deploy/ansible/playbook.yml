---
- name: Install ibexporter
  hosts: all
  become: true
  # One node first, then the rest in batches. A failure stops the rollout.
  serial: "{{ batches | default([1, '10%']) }}"
  max_fail_percentage: 0
  roles:
    - ibexporter
