# The package, and the daemons that must run before any tunnel does.

- name: Install or upgrade
  when: _kubegate_needs_package
  block:
    - ansible.builtin.include_tasks: upload.yml

    - name: Install the package
      ansible.builtin.command:
        argv: >-
          {{ _kubegate_tool.install + [_kubegate_folder.path ~ '/package.' ~ kubegate_package_format] }}
      environment: {LC_ALL: C}
      register: _kubegate_install
      # Unattended upgrades hold dpkg's lock now and then. rpm waits for its own.
      until: _kubegate_install.stderr is not search('locked by')
      retries: "{{ _kubegate_polls }}"
      delay: "{{ _kubegate_poll_seconds }}"
      changed_when: true
      failed_when: _kubegate_install.rc != 0 or 'scriptlet failed' in _kubegate_install.stderr
  always:
    - ansible.builtin.include_tasks: discard.yml

- name: Restart the daemons that run another version
  ansible.builtin.command: "{{ _kubegate_command }} restart"
  register: _kubegate_restart
  when: _kubegate_needs_restart
  changed_when: _kubegate_restart.stdout is search('(?m)^(restarted|reloaded) ')

# The next node must not restart its daemons before these are back.
- ansible.builtin.include_tasks: ready.yml
  vars:
    daemons: "{{ _kubegate_ready }}"
  when: _kubegate_ready != [] and (_kubegate_needs_package or _kubegate_needs_restart)

- ansible.builtin.include_tasks: setup.yml
  vars:
    step: Set up the node's daemons
    flags: "{{ ['--part', 'agent'] if _kubegate_is_control_plane else _kubegate_worker_flags }}"
  when: "'gate' not in _kubegate_units or 'agent' not in _kubegate_units"
