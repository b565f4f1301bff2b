# What the tasks derive from the operator's variables and from the facts of tasks/survey.yml.
# Those facts describe a node as it was before the run.

_kubegate_variables:
  - kubegate_balancer_tasks
  - kubegate_balancer_timeout
  - kubegate_batches
  - kubegate_control_plane_flags
  - kubegate_deb
  - kubegate_enforce
  - kubegate_load_balancers
  - kubegate_lockdown
  - kubegate_node_ranges
  - kubegate_package_format
  - kubegate_pod_cidrs
  - kubegate_public_key
  - kubegate_rpm

# Daemons that restart are back well within these two minutes.
_kubegate_poll_seconds: 3
_kubegate_polls: 40

# The package

_kubegate_command: /opt/kubegate/bin/kubegate
_kubegate_formats: {Debian: deb, RedHat: rpm, Suse: rpm}
_kubegate_tools:
  deb:
    file_name: '^kubegate_([^_]+)_\w+\.deb$'
    query: [dpkg-query, --show, "--showformat=${db:Status-Status} ${Version}", kubegate]
    unpack: dpkg-deb --extract package.deb .
    install: [dpkg, --install]
    remove: [dpkg, --purge, kubegate]
  rpm:
    file_name: '^kubegate-([^-]+)-\d+\.\w+\.rpm$'
    query: [rpm, --query, --queryformat, "installed %{VERSION}", kubegate]
    unpack: rpm2archive - <package.rpm | tar -xzf -
    install: [rpm, --upgrade, --oldpackage]
    remove: [rpm, --erase, kubegate]
_kubegate_tool: "{{ _kubegate_tools[kubegate_package_format] }}"
_kubegate_package: >-
  {{ [inventory_dir, kubegate_deb if kubegate_package_format == 'deb' else kubegate_rpm]
     | map('expanduser') | path_join }}
_kubegate_version: >-
  {{ _kubegate_package | basename | regex_findall(_kubegate_tool.file_name) | first }}
_kubegate_needs_package: "{{ _kubegate_installed != 'installed ' ~ _kubegate_version }}"
# rpm only warns if the daemons did not restart, and counts the upgrade as done.
_kubegate_needs_restart: >-
  {{ not _kubegate_needs_package and _kubegate_versions | difference([_kubegate_version]) != [] }}

# The operator's settings

_kubegate_balancers: "{{ [kubegate_load_balancers] | flatten }}"
_kubegate_has_balancer: "{{ _kubegate_balancers != ['none'] }}"
_kubegate_key_file: "{{ [inventory_dir, kubegate_public_key | expanduser] | path_join }}"
_kubegate_key: "{{ lookup('ansible.builtin.file', _kubegate_key_file) }}"
_kubegate_tasks_file: "{{ [inventory_dir, kubegate_balancer_tasks | expanduser] | path_join }}"

# The cluster

_kubegate_role: >-
  {{ 'control-plane' if 'kubegate_control_planes' in group_names else 'worker' }}
_kubegate_is_control_plane: "{{ _kubegate_role == 'control-plane' }}"
_kubegate_control_planes: >-
  {{ groups.kubegate_control_planes | select('in', groups.kubegate_reached) | list }}
_kubegate_is_first: "{{ [inventory_hostname] == _kubegate_control_planes[:1] }}"
_kubegate_absent: "{{ groups.kubegate_control_planes | reject('in', groups.kubegate_reached) | list }}"
_kubegate_protocols: >-
  {{ _kubegate_control_planes | map('extract', hostvars, '_kubegate_protocol') | list }}
_kubegate_modes: "{{ _kubegate_control_planes | map('extract', hostvars, '_kubegate_mode') | list }}"

# A control plane that is left out may be the only other one, or lack the gate that the balancer is
# about to expect. So the rollout takes its next step only with all of them.
_kubegate_advances: "{{ _kubegate_absent == [] }}"
_kubegate_gets_gate: "{{ _kubegate_advances or 'gate' in _kubegate_units }}"
_kubegate_adds_lockdown: >-
  {{ kubegate_lockdown | bool and 'lockdown' not in _kubegate_units
     and (_kubegate_advances or not _kubegate_is_control_plane) }}
# A bare control plane among enforcing ones must not let outsiders in while it passes through audit.
_kubegate_is_late: "{{ 'gate' not in _kubegate_units and 'enforce' in _kubegate_modes }}"
_kubegate_switch_is_due: >-
  {{ _kubegate_has_balancer and 'required' not in _kubegate_protocols }}
_kubegate_switch_back_is_due: >-
  {{ _kubegate_protocols | intersect(['optional', 'required']) != [] }}

# The flags of `kubegate setup`. It keeps each setting that is not named, so none of these opens a
# gate or takes a part away.

_kubegate_usual_parts: >-
  {{ ['gate', 'tunnel', 'agent'] if _kubegate_is_control_plane else ['agent', 'proxy'] }}
_kubegate_parts: >-
  {{ _kubegate_usual_parts + _kubegate_units | intersect(['proxy', 'lockdown']) }}
_kubegate_part_flags: "{{ ['--part'] | product(_kubegate_parts | unique) | flatten }}"
_kubegate_pod_flags: "{{ ['--pod-cidr'] | product([kubegate_pod_cidrs] | flatten) | flatten }}"
_kubegate_range_flags: >-
  {{ _kubegate_pod_flags + ['--node-range'] | product([kubegate_node_ranges] | flatten) | flatten }}
_kubegate_lockdown_flags: >-
  {{ ['--part', 'lockdown'] + ([] if _kubegate_is_control_plane else _kubegate_range_flags) }}
_kubegate_worker_flags: >-
  {{ _kubegate_part_flags + (_kubegate_range_flags if 'lockdown' in _kubegate_units else []) }}
_kubegate_gate_flags: >-
  {{ _kubegate_part_flags + _kubegate_pod_flags + kubegate_control_plane_flags
     + ['--load-balancer'] | product(_kubegate_balancers) | flatten
     + (['--proxy-protocol', 'optional']
        if _kubegate_has_balancer and _kubegate_protocol == 'off' else []) }}
_kubegate_closing_flags: >-
  {{ (['--proxy-protocol', 'required'] if _kubegate_has_balancer else [])
     + (['--mode', 'enforce'] if kubegate_enforce | bool or _kubegate_is_late else []) }}

# The answer of the last `kubegate setup --json`. A bad flag leaves it empty.
_kubegate_outcome: "{{ _kubegate_setup.stdout | default('{}', true) | from_json }}"
