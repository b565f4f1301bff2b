# What can be told without a node. preflight.yml has `kubegate setup` judge the rest.
# No message quotes kubegate_public_key or its file, since either may hold a private key by mistake.

- ansible.builtin.import_tasks: common_variables.yml
  vars:
    address: '(\d{1,3}(\.\d{1,3}){3}|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+)(/\d{1,3})?$'
    one_public_key: "-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----$"
    ranges:
      kubegate_load_balancers: "{{ _kubegate_balancers if _kubegate_has_balancer else [] }}"
      kubegate_pod_cidrs: "{{ [kubegate_pod_cidrs] | flatten }}"
      kubegate_node_ranges: "{{ [kubegate_node_ranges] | flatten }}"
    switches:
      kubegate_enforce: "{{ kubegate_enforce | string | lower }}"
      kubegate_lockdown: "{{ kubegate_lockdown | string | lower }}"
    more_problems: |-
      {% if not _kubegate_balancers %}
      Set kubegate_load_balancers to the addresses that the balancer connects from, or to `none`.
      {% endif %}
      {% for name in ranges %}
      {% for text in ranges[name] | map('string') | reject('match', address) %}
      {{ name }}: {{ text }} is not an IP address or range.
      {% endfor %}
      {% endfor %}
      {% for name in switches if switches[name] not in ['true', 'false', 'yes', 'no'] %}
      {{ name }} must be true or false.
      {% endfor %}
      {% if kubegate_control_plane_flags is string or kubegate_control_plane_flags is not sequence %}
      kubegate_control_plane_flags must be a list.
      {% elif kubegate_control_plane_flags | join(' ') is search('--(mode|proxy-p|part|undo|apply)') %}
      kubegate_control_plane_flags must leave --mode, --proxy-protocol, --part, --undo and --apply
      to the playbook.
      {% endif %}
      {% if not kubegate_public_key and switches.kubegate_enforce in ['true', 'yes'] %}
      Set kubegate_public_key to the .pub file from `kubegate ticket keygen`. Without a key,
      enforcing gates would shut out every client outside the cluster.
      {% elif kubegate_public_key
         and (_kubegate_key_file is not file or _kubegate_key is not match(one_public_key)) %}
      kubegate_public_key must be the path of a file with one public key, such as signing.key.pub.
      The private key stays on your machine.
      {% endif %}
