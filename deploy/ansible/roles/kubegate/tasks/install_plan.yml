# Check mode. Each step of a run builds on the one before, so no later one could be previewed alone.
# This shows the difference between the node as it is and as the run would leave it.

- name: Show the package's change
  ansible.builtin.debug:
    msg: >-
      {{ 'install ' ~ _kubegate_package | basename if _kubegate_needs_package
         else 'restart the daemons that run another version' }}
  when: _kubegate_needs_package or _kubegate_needs_restart
  changed_when: true

- name: Ask the wanted version for its plan
  block:
    - ansible.builtin.import_tasks: unpack.yml

    # --force, since the checks would ask for what the earlier steps bring about.
    - ansible.builtin.import_tasks: setup.yml
      vars:
        step: Plan the setup
        preview: true
        control_plane: >-
          {{ _kubegate_gate_flags + (_kubegate_closing_flags if _kubegate_advances else [])
             if _kubegate_gets_gate else ['--part', 'agent'] }}
        flags: >-
          {{ (control_plane if _kubegate_is_control_plane else _kubegate_worker_flags)
             + (_kubegate_lockdown_flags if _kubegate_adds_lockdown else []) + ['--force'] }}
  always:
    - ansible.builtin.import_tasks: discard.yml
