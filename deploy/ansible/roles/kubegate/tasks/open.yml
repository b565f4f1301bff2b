- ansible.builtin.include_tasks: setup.yml
  vars:
    step: Take connections with or without a header or a ticket
    flags: [--part, gate, --mode, audit, --proxy-protocol, optional]
  when: _kubegate_protocol == 'required'
