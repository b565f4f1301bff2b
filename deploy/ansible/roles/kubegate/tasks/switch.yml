# Runs the operator's tasks for the balancer, or asks for the `change`.

- name: Run kubegate_balancer_tasks
  ansible.builtin.include_tasks: "{{ _kubegate_tasks_file }}"
  when: _kubegate_is_first and kubegate_balancer_tasks is truthy

- name: Ask for the switch
  ansible.builtin.debug:
    msg: >-
      {{ 'The run would wait for you to' if ansible_check_mode else 'Now' }} {{ change }}.
  when: _kubegate_is_first and not kubegate_balancer_tasks
  changed_when: ansible_check_mode

- name: Set the deadline
  ansible.builtin.set_fact:
    _kubegate_deadline: "{{ now().timestamp() + kubegate_balancer_timeout | int }}"
