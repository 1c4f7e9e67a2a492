---
- name: Check that a package is named
  ansible.builtin.assert:
    that: ibexporter_package is search('[.](deb|rpm)$')
    fail_msg: Set ibexporter_package to the .deb or .rpm file.
    quiet: true

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ ibexporter_package }}"
    dest: /var/cache/ibexporter/
    mode: "0644"

- name: Install the .deb
  ansible.builtin.apt:
    deb: /var/cache/ibexporter/{{ ibexporter_package | basename }}
  when: ibexporter_package.endswith('.deb')

- name: Install the .rpm
  ansible.builtin.dnf:
    name: /var/cache/ibexporter/{{ ibexporter_package | basename }}
    disable_gpg_check: true
  when: ibexporter_package.endswith('.rpm')

- name: Write the configuration
  ansible.builtin.copy:
    content: "{{ ibexporter_config | default({}) | to_nice_yaml }}"
    dest: /etc/ibexporter/config.yml
    mode: "0644"
    validate: >-
      /usr/bin/ibexporter --config.check --config.file=%s {{ ibexporter_options | join(" ") | replace("%", "%%") }}
  notify: Reload ibexporter

- name: Check the options, and the files that they name
  ansible.builtin.command: >-
    /usr/bin/ibexporter --config.check --config.file=/etc/ibexporter/config.yml {{ ibexporter_options | join(' ') }}
  changed_when: false

- name: Write the options
  ansible.builtin.copy:
    content: |
      OPTIONS="{{ (['--config.file=/etc/ibexporter/config.yml'] + ibexporter_options) | join(' ') }}"
    dest: /etc/default/ibexporter
    mode: "0644"
  notify: Restart ibexporter

- name: Let the inspector enter network namespaces
  ansible.builtin.copy:
    src: /usr/share/ibexporter/network-namespaces.conf
    remote_src: true
    dest: /etc/systemd/system/ibexporter-inspector.service.d/
    mode: "0644"
  when: ibexporter_network_namespaces | bool
  notify: Restart ibexporter

- name: Keep the inspector out of network namespaces
  ansible.builtin.file:
    path: /etc/systemd/system/ibexporter-inspector.service.d/network-namespaces.conf
    state: absent
  when: not ibexporter_network_namespaces | bool
  notify: Restart ibexporter

- name: Start it now and at boot
  ansible.builtin.systemd:
    name: ibexporter
    state: started
    enabled: true
