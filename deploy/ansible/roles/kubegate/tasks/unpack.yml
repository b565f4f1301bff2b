# Makes the wanted version runnable below `_kubegate_root`, without installing it.

- ansible.builtin.import_tasks: upload.yml

- name: Unpack the package
  ansible.builtin.shell:
    cmd: "{{ _kubegate_tool.unpack }}"
    chdir: "{{ _kubegate_folder.path }}"
  when: _kubegate_needs_package
  check_mode: false
  changed_when: false

- name: Note where it is
  ansible.builtin.set_fact:
    _kubegate_root: "{{ _kubegate_folder.path | default('') }}"
