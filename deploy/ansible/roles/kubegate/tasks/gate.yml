- ansible.builtin.include_tasks: setup.yml
  vars:
    step: Set up the gate and the tunnel
    flags: "{{ _kubegate_gate_flags }}"
  when: not _kubegate_is_late

# Setup refuses `required` for a bare API server, since it cannot know that the balancer has been
# switched. So its other checks are asked first, and that one is overruled. The proof still runs.
- name: Catch up with the enforcing control planes
  when: _kubegate_is_late
  block:
    - ansible.builtin.include_tasks: refusals.yml
      vars:
        flags: "{{ _kubegate_gate_flags }}"

    - ansible.builtin.include_tasks: setup.yml
      vars:
        step: Set up an enforcing gate and the tunnel
        flags: >-
          {{ _kubegate_gate_flags + _kubegate_closing_flags
             + (['--force'] if _kubegate_has_balancer else []) }}
