- name: Switch to the gates
  vars:
    kubegate_to_gates: true
    change: >-
      turn on the balancer's PROXY protocol for port 6443, and move its health check to GET /readyz
      on port 9443
    since: "{{ _kubegate_peers.stdout_lines[0] | float }}"
    peers: >-
      {{ _kubegate_peers.stdout_lines[1:] | join | default('[]', true) | from_json
         | selectattr('daemon', '==', 'gate') | map(attribute='tables.peers', default=[])
         | flatten | selectattr('balancer') | list }}
    switched: >-
      {{ peers | map(attribute='last_header_at') | select | select('>', since | float) | list != []
         and peers | map(attribute='last_plain_at') | select | select('>', since | float) | list == [] }}
  block:
    - ansible.builtin.import_tasks: switch.yml

    # A quiet cluster sends nothing through its balancer, but setup's preview dials the endpoint.
    - name: Wait until the gate gets PROXY headers, and nothing else
      ansible.builtin.shell: |
        date +%s.%N
        {{ _kubegate_command }} setup control-plane --part gate --proxy-protocol required >&2
        {{ _kubegate_command }} status --json
      register: _kubegate_peers
      until: switched or now().timestamp() > _kubegate_deadline | float
      retries: "{{ kubegate_balancer_timeout | int // _kubegate_poll_seconds + 1 }}"
      delay: "{{ _kubegate_poll_seconds }}"
      when: not ansible_check_mode
      changed_when: false
      failed_when: false

    - name: Stop at a balancer that was not switched
      ansible.builtin.fail:
        msg: >-
          After {{ kubegate_balancer_timeout }} s this gate does not get a PROXY header with each
          connection from {{ _kubegate_balancers | join(', ') }}. The cluster works as it is. To go on,
          {{ change }}, and run this again.
      when: not ansible_check_mode and not switched
