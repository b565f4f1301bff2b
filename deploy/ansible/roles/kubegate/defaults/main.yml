# docs/ansible.md describes these. A path is relative to the inventory's folder.
kubegate_deb: ""
kubegate_rpm: ""
kubegate_package_format: "{{ _kubegate_formats[ansible_facts.os_family] | default('') }}"

kubegate_load_balancers: []
kubegate_pod_cidrs: []
kubegate_public_key: ""
kubegate_enforce: true
kubegate_control_plane_flags: []

kubegate_balancer_tasks: ""
kubegate_balancer_timeout: 1800

kubegate_lockdown: false
kubegate_node_ranges: []
