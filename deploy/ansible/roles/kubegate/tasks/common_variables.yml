# The checks that both playbooks make before they connect to any node. `more_problems` adds to them.

- name: Check the inventory and the variables
  vars:
    control_planes: "{{ groups.kubegate_control_planes | default([]) }}"
    both: "{{ control_planes | intersect(groups.kubegate_workers | default([])) }}"
    unknown: >-
      {{ query('ansible.builtin.varnames', '^kubegate_') | difference(_kubegate_variables) }}
    problems: |-
      {% if not control_planes %}
      The inventory has no host in the group kubegate_control_planes.
      {% endif %}
      {% for name in both %}
      {{ name }} is in both kubegate_control_planes and kubegate_workers.
      {% endfor %}
      {% for name in unknown %}
      There is no variable {{ name }}. docs/ansible.md lists them.
      {% endfor %}
      {% if kubegate_balancer_tasks and _kubegate_tasks_file is not file %}
      kubegate_balancer_tasks: there is no file {{ _kubegate_tasks_file }}.
      {% endif %}
      {% if kubegate_balancer_timeout | string is not match('[0-9]+$') %}
      kubegate_balancer_timeout must be a number of seconds.
      {% endif %}
      {{ more_problems | default('', true) }}
  ansible.builtin.fail:
    msg: "{{ problems | trim }}"
  when: problems | default('', true) | trim != ''
