- name: Switch to the API servers
  vars:
    kubegate_to_gates: false
    change: >-
      turn off the balancer's PROXY protocol, and move its health check to GET /readyz over HTTPS on
      port 6443
    obstacles: >-
      {{ _kubegate_outcome.refusals | default([]) | select('search', 'switch the balancer') | list }}
  block:
    - ansible.builtin.import_tasks: switch.yml

    - name: Wait until the gate gets neither PROXY headers nor health checks
      ansible.builtin.command: "{{ _kubegate_command }} setup control-plane --part gate --undo --json"
      register: _kubegate_setup
      until: obstacles == [] or now().timestamp() > _kubegate_deadline | float
      retries: "{{ kubegate_balancer_timeout | int // _kubegate_poll_seconds + 1 }}"
      delay: "{{ _kubegate_poll_seconds }}"
      when: not ansible_check_mode and 'gate' in _kubegate_units
      changed_when: false
      failed_when: false
      no_log: true

    - name: Stop at a balancer that was not switched
      ansible.builtin.fail:
        msg: "After {{ kubegate_balancer_timeout }} s, {{ obstacles | join('; ') }}."
      when: not ansible_check_mode and obstacles != []
