---
- name: Restart ibexporter
  ansible.builtin.systemd:
    name: ibexporter
    state: restarted
    daemon_reload: true
