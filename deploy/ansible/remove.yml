# Takes KubeGate off a cluster, and then removes the package. See docs/ansible.md.

- name: Check the variables
  hosts: kubegate_control_planes:kubegate_workers
  any_errors_fatal: true
  gather_facts: false
  tasks:
    - ansible.builtin.import_role: {name: kubegate, tasks_from: common_variables}

- name: Survey the nodes
  ansible.builtin.import_playbook: survey.yml

- name: Check that it can be removed
  hosts: kubegate_reached
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.import_role: {name: kubegate, tasks_from: remove_plan}

- name: Open the gates
  hosts: kubegate_control_planes:&kubegate_reached
  serial: 1
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode
    - ansible.builtin.import_role: {name: kubegate, tasks_from: open}

- name: Switch the balancer back
  hosts: kubegate_control_planes:&kubegate_reached
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: not _kubegate_switch_back_is_due
    - ansible.builtin.import_role: {name: kubegate, tasks_from: balancer_to_api_servers}

- name: Take the API servers out
  hosts: kubegate_control_planes:&kubegate_reached
  serial: 1
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode
    - ansible.builtin.import_role: {name: kubegate, tasks_from: remove_gate}

- name: Clear the workers
  hosts: kubegate_workers:&kubegate_reached
  serial: "{{ kubegate_batches | default([1, '25%']) }}"
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode
    - ansible.builtin.import_role: {name: kubegate, tasks_from: remove_node}

- name: Clear the control planes
  hosts: kubegate_control_planes:&kubegate_reached
  serial: 1
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode
    - ansible.builtin.import_role: {name: kubegate, tasks_from: remove_node}
