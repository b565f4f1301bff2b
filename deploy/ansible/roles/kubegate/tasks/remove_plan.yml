# A gate that was left out would turn the balancer away once that is switched back. A run with
# workers alone is safe: setup keeps an agent that a tunnel still uses.
- name: Check that every control plane takes part
  ansible.builtin.assert:
    that: _kubegate_advances
    fail_msg: >-
      Removing needs every control plane, and this run lacks {{ _kubegate_absent | join(', ') }}.
      Run this again when it is back, or take it out of the inventory if it is gone for good.
    quiet: true
  when: _kubegate_is_control_plane

- name: Check that the package can undo the setup
  ansible.builtin.assert:
    that: _kubegate_has_command or _kubegate_units == []
    fail_msg: >-
      This node was not set up from the package. Run install.yml first, or follow "Removing" in
      docs/install.md.
    quiet: true

- name: Show what would change
  when: ansible_check_mode
  block:
    # --force, since the checks would ask for what the earlier steps bring about.
    - ansible.builtin.include_tasks: setup.yml
      vars:
        step: Plan the undoing
        preview: true
        flags: [--undo, --force]
      when: _kubegate_has_command

    - name: Show the package's change
      ansible.builtin.debug:
        msg: remove the package kubegate
      when: _kubegate_installed != ''
      changed_when: true
