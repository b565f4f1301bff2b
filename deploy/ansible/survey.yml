# How install.yml and remove.yml begin. It changes nothing.

# The one play that goes on without a node. Later ones see only the group that it makes.
- name: Reach the nodes
  hosts: kubegate_control_planes:kubegate_workers
  gather_facts: false
  become: true
  tasks:
    - name: Read the distribution
      ansible.builtin.setup:
        gather_subset: ["!all", "!min", distribution]

    - name: Note the nodes that answered
      ansible.builtin.group_by:
        key: kubegate_reached
      changed_when: false

- name: Read each node's state
  hosts: kubegate_reached
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - ansible.builtin.import_role: {name: kubegate, tasks_from: survey}
