---
- name: Restart ibexporter
  ansible.builtin.systemd:
    name: ibexporter
    state: restarted
    daemon_reload: true
  register: ibexporter_restart

- name: Reload ibexporter
  ansible.builtin.systemd:
    name: ibexporter
    state: reloaded
  when: ibexporter_restart is not defined
