- name: Remove the temporary folder
  ansible.builtin.file:
    path: "{{ _kubegate_folder.path }}"
    state: absent
  when: _kubegate_folder.path is defined
  check_mode: false
  diff: false
  changed_when: false

- name: Forget the unpacked package
  ansible.builtin.set_fact:
    _kubegate_root: ""
