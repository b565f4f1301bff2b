# Waits until `daemons` are ready, and else fails with the table of `kubegate status`.

- name: Wait for the daemons
  vars: &unready
    unready: >-
      {{ _kubegate_status.stdout | default('[]', true) | from_json
         | selectattr('daemon', 'in', daemons) | rejectattr('ready') | list }}
  ansible.builtin.command: "{{ _kubegate_command }} status --json"
  register: _kubegate_status
  until: unready == [] or _kubegate_status.attempts == _kubegate_polls
  retries: "{{ _kubegate_polls }}"
  delay: "{{ _kubegate_poll_seconds }}"
  changed_when: false
  failed_when: false

- name: Stop at a daemon that is not ready
  vars: *unready
  ansible.builtin.command: "{{ _kubegate_command }} status"
  when: unready != [] or _kubegate_status.stdout == ''
  changed_when: false
