# Stops the run if `kubegate setup --apply` would refuse `flags`.

- ansible.builtin.import_tasks: setup.yml
  vars: {step: Have setup check the settings, preview: true, shown: false}

- name: Stop at setup's refusal
  ansible.builtin.fail:
    msg: "{{ _kubegate_outcome.refusals | join('; ') }}"
  when: _kubegate_outcome.refusals != []
