# Puts the package into a temporary folder, which discard.yml removes. Hardened hosts mount /tmp and
# /var/tmp with noexec.

- name: Upload the package
  when: _kubegate_needs_package
  check_mode: false
  diff: false
  block:
    - name: Make a temporary folder
      ansible.builtin.tempfile: {state: directory, path: /var/cache, prefix: kubegate-}
      register: _kubegate_folder
      changed_when: false

    - name: Copy the package there
      ansible.builtin.copy:
        src: "{{ _kubegate_package }}"
        dest: "{{ _kubegate_folder.path }}/package.{{ kubegate_package_format }}"
        mode: "0600"
      changed_when: false
