---
- name: Apply udev rules
  ansible.builtin.command: udevadm trigger --subsystem-match=infiniband_mad --action=add --settle
  changed_when: true

- name: Restart ibexporter
  ansible.builtin.systemd:
    name: ibexporter
    state: restarted
    daemon_reload: true
