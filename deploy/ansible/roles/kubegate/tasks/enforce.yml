# Two steps, since only a gate that believes the header can tell whom `enforce` would refuse.

- ansible.builtin.include_tasks: setup.yml
  vars:
    step: Require the PROXY header
    flags: [--part, gate, --proxy-protocol, required]
  when: _kubegate_has_balancer and _kubegate_protocol != 'required'

- ansible.builtin.include_tasks: setup.yml
  vars:
    step: Enforce
    flags: [--part, gate, --mode, enforce]
  when: kubegate_enforce | bool and _kubegate_mode != 'enforce'
