# The last checks before the first change, which is to trust the key.

- name: Check that the node has the role of its group
  ansible.builtin.assert:
    that:
      - "'/etc/kubernetes/kubelet.conf' in _kubegate_files.stdout_lines"
      - ('kube-apiserver.yaml' in _kubegate_files.stdout) == _kubegate_is_control_plane
    fail_msg: >-
      The inventory has this host as a {{ _kubegate_role }}, but kubeadm has not made it one.
      Move it to its group, or join it first as docs/joining.md says.
    quiet: true

- name: Check the package
  ansible.builtin.assert:
    that:
      - _kubegate_package is file
      - _kubegate_package | basename is match(_kubegate_tool.file_name)
    fail_msg: >-
      Set kubegate_{{ kubegate_package_format }} to the package, under the name that `make dist` gave
      it. {{ _kubegate_package }} is no such file.
    quiet: true

- name: Check that lockdown has nft
  ansible.builtin.assert:
    that: _kubegate_files.stdout_lines | select('search', '/nft$') | list != []
    fail_msg: kubegate_lockdown needs the program nft. Install nftables on this node.
    quiet: true
  when: kubegate_lockdown | bool

- name: Try the settings on one node of each role
  vars:
    first_worker: >-
      {{ groups.kubegate_workers | default([]) | select('in', groups.kubegate_reached) | first }}
  when: >-
    _kubegate_is_first if _kubegate_is_control_plane
    else kubegate_lockdown | bool and inventory_hostname == first_worker
  block:
    - ansible.builtin.include_tasks: unpack.yml

    - ansible.builtin.include_tasks: refusals.yml
      vars:
        flags: "{{ _kubegate_gate_flags if _kubegate_is_control_plane else _kubegate_lockdown_flags }}"
      when: _kubegate_gets_gate or not _kubegate_is_control_plane

    - ansible.builtin.include_tasks: key.yml
      when: _kubegate_is_control_plane and kubegate_public_key is truthy
  always:
    - ansible.builtin.include_tasks: discard.yml
