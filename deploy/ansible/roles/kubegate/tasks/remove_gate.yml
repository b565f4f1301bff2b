- ansible.builtin.import_tasks: setup.yml
  vars:
    step: Undo lockdown, the gate and the tunnel
    flags: [--part, lockdown, --part, gate, --part, tunnel, --undo]
  when: _kubegate_has_command
