- name: List the trusted keys
  ansible.builtin.command: >-
    {{ _kubegate_root }}{{ _kubegate_command }} ticket list --json
    --kubeconfig /etc/kubernetes/admin.conf
  register: _kubegate_policy
  check_mode: false
  changed_when: false

- name: Trust the key unless it is listed
  vars:
    trusted: "{{ (_kubegate_policy.stdout | from_json)['keys'] | map(attribute='public_key') }}"
  when: _kubegate_key.split() | join not in trusted | map('split') | map('join') | list
  block:
    - name: Trust the key
      ansible.builtin.command:
        cmd: >-
          {{ _kubegate_root }}{{ _kubegate_command }} ticket trust -
          --kubeconfig /etc/kubernetes/admin.conf
        stdin: "{{ _kubegate_key }}"
      when: not ansible_check_mode
      changed_when: true

    - name: Show the key's change
      ansible.builtin.debug:
        msg: trust {{ _kubegate_key_file }} in the ConfigMap kube-system/kubegate
      when: ansible_check_mode
      changed_when: true
