# Sets the facts from which vars/main.yml decides what a node needs.

- name: Check the distribution
  ansible.builtin.assert:
    that: kubegate_package_format in _kubegate_tools
    fail_msg: >-
      Set kubegate_package_format to deb or rpm for this host of the family
      {{ ansible_facts.os_family }}.
    quiet: true

- name: Look for kubeadm's files and KubeGate's
  ansible.builtin.shell: >-
    ls -d /etc/kubernetes/kubelet.conf /etc/kubernetes/manifests/kube-apiserver.yaml
    /etc/kubegate/config.yaml /etc/systemd/system/kubegate-*.service {{ _kubegate_command }};
    command -v nft
  register: _kubegate_files
  check_mode: false
  changed_when: false
  failed_when: false

- name: Ask for the installed package
  ansible.builtin.command:
    argv: "{{ _kubegate_tool.query }}"
  register: _kubegate_query
  check_mode: false
  changed_when: false
  failed_when: _kubegate_query.rc not in [0, 1]

- name: Ask the daemons
  ansible.builtin.command: "{{ _kubegate_command }} status --json"
  register: _kubegate_status
  when: _kubegate_command in _kubegate_files.stdout_lines
  check_mode: false
  changed_when: false
  failed_when: false

# The file, since a gate that is down just now has its settings all the same.
- name: Read the gate's settings
  ansible.builtin.slurp:
    src: /etc/kubegate/config.yaml
  register: _kubegate_config
  when:
    - "'/etc/kubegate/config.yaml' in _kubegate_files.stdout_lines"
    - "'kubegate-gate.service' in _kubegate_files.stdout"
  no_log: true

- name: Note the node's state
  vars:
    reports: "{{ _kubegate_status.stdout | default('[]', true) | from_json }}"
    config: "{{ _kubegate_config.content | default('') | b64decode | from_yaml or {} }}"
    gate: "{{ config | combine(config.gate | default({}, true)) }}"
  ansible.builtin.set_fact:
    _kubegate_installed: "{{ _kubegate_query.stdout if _kubegate_query.rc == 0 else '' }}"
    _kubegate_root: ""
    _kubegate_has_command: "{{ _kubegate_command in _kubegate_files.stdout_lines }}"
    _kubegate_units: "{{ _kubegate_files.stdout | regex_findall('kubegate-([a-z]+)[.]service') }}"
    _kubegate_ready: "{{ reports | selectattr('ready') | map(attribute='daemon') | list }}"
    _kubegate_versions: >-
      {{ reports | selectattr('version', 'defined') | map(attribute='version') | list }}
    _kubegate_mode: "{{ gate.mode | default('') }}"
    # YAML reads a bare `off` as false.
    _kubegate_protocol: "{{ (gate['proxy-protocol'] or 'off') if 'proxy-protocol' in gate else '' }}"
