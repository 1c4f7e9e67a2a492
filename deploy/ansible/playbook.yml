---
- name: Install ibexporter
  hosts: all
  become: true
  roles:
    - ibexporter
