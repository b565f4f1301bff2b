# Runs `kubegate setup` with `flags`, as the task `step`. With `preview` it changes nothing, and may
# run from a package that is only unpacked. `shown` says whether its steps count as changes.

- name: "{{ step }}"
  vars:
    root: "{{ _kubegate_root if preview | default(false) else '' }}"
  ansible.builtin.command:
    argv: >-
      {{ [root ~ _kubegate_command, 'setup', _kubegate_role, '--json'] + flags
         + ([] if preview | default(false) else ['--apply'])
         + (['--executable', _kubegate_command] if root and _kubegate_has_command else []) }}
  register: _kubegate_setup
  check_mode: false
  changed_when: shown | default(true) and _kubegate_outcome.changed | default(false)
  failed_when: false
  no_log: true  # Its diffs quote the API server's manifest, so only --diff shows them.

- name: Stop at setup's error
  ansible.builtin.fail:
    msg: >-
      {{ _kubegate_outcome.error | default('') or _kubegate_setup.stderr | default('')
         or _kubegate_setup.msg }}
  when: _kubegate_setup.rc | default(1) != 0

- name: Show setup's steps
  vars:
    text: |-
      {% for each in _kubegate_outcome.steps %}
      {{ each.summary }}
      {% if ansible_diff_mode and each.diff %}
      {{ each.diff | indent(4, true) }}
      {% endif %}
      {% endfor %}
  ansible.builtin.debug:
    # A package that is only unpacked names its own folder in the units.
    msg: "{{ text | replace(_kubegate_root ~ _kubegate_command, _kubegate_command) }}"
  when: _kubegate_setup is changed and (ansible_check_mode or ansible_diff_mode)

- name: Show setup's warnings
  ansible.builtin.debug:
    msg: "{{ _kubegate_outcome.warnings }}"
  when: shown | default(true) and _kubegate_outcome.warnings != []
