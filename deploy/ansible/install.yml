# Takes a kubeadm cluster to enforcing gates, or to another version. See docs/ansible.md.

- name: Check the variables
  hosts: kubegate_control_planes:kubegate_workers
  any_errors_fatal: true
  gather_facts: false
  tasks:
    - ansible.builtin.import_role: {name: kubegate, tasks_from: variables}

- name: Survey the nodes
  ansible.builtin.import_playbook: survey.yml

- name: Check the settings against the cluster
  hosts: kubegate_reached
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.import_role: {name: kubegate, tasks_from: preflight}

- name: Show what would change
  hosts: kubegate_reached
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: not ansible_check_mode
    - ansible.builtin.import_role: {name: kubegate, tasks_from: install_plan}

- name: Start the workers' daemons
  hosts: kubegate_workers:&kubegate_reached
  serial: "{{ kubegate_batches | default([1, '25%']) }}"
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode
    - ansible.builtin.import_role: {name: kubegate, tasks_from: node}

- name: Start the control planes' agents
  hosts: kubegate_control_planes:&kubegate_reached
  serial: 1
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode
    - ansible.builtin.import_role: {name: kubegate, tasks_from: node}

- name: Put each API server behind its gate and tunnel
  hosts: kubegate_control_planes:&kubegate_reached
  serial: 1
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode or not _kubegate_gets_gate
    - ansible.builtin.import_role: {name: kubegate, tasks_from: gate}

- name: Switch the balancer
  hosts: kubegate_control_planes:&kubegate_reached
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: not _kubegate_advances or not _kubegate_switch_is_due
    - ansible.builtin.import_role: {name: kubegate, tasks_from: balancer_to_gates}

- name: Close the gates
  hosts: kubegate_control_planes:&kubegate_reached
  serial: 1
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode or not _kubegate_advances
    - ansible.builtin.import_role: {name: kubegate, tasks_from: enforce}

- name: Lock the control planes down
  hosts: kubegate_control_planes:&kubegate_reached
  serial: 1
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode or not _kubegate_adds_lockdown
    - ansible.builtin.import_role: {name: kubegate, tasks_from: lockdown}

- name: Lock the workers down
  hosts: kubegate_workers:&kubegate_reached
  serial: "{{ kubegate_batches | default([1, '25%']) }}"
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.meta: end_host
      when: ansible_check_mode or not _kubegate_adds_lockdown
    - ansible.builtin.import_role: {name: kubegate, tasks_from: lockdown}

- name: Check the result
  hosts: kubegate_reached
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.import_role: {name: kubegate, tasks_from: result}
