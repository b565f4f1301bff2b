- ansible.builtin.import_tasks: setup.yml
  vars:
    step: Set up lockdown
    flags: "{{ _kubegate_lockdown_flags }}"
