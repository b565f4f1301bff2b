- ansible.builtin.import_tasks: setup.yml
  vars:
    step: Undo the node's daemons
    flags: [--undo]
  when: _kubegate_has_command

- name: Remove the package
  ansible.builtin.command:
    argv: "{{ _kubegate_tool.remove }}"
  environment: {LC_ALL: C}
  register: _kubegate_removal
  until: _kubegate_removal.stderr is not search('locked by')
  retries: "{{ _kubegate_polls }}"
  delay: "{{ _kubegate_poll_seconds }}"
  when: _kubegate_installed != ''
  changed_when: true
