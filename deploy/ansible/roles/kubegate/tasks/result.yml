- name: Stop at a rollout that waits for a control plane
  ansible.builtin.fail:
    msg: >-
      The rollout goes on only when every control plane takes part, and this run lacks
      {{ _kubegate_absent | join(', ') }}. The cluster works as it is. Run this again when it is
      back, or take it out of the inventory if it is gone for good.
  when:
    - _kubegate_is_control_plane and not _kubegate_advances
    - >-
      'gate' not in _kubegate_units
      or (_kubegate_has_balancer and _kubegate_protocol != 'required')
      or (kubegate_enforce | bool and _kubegate_mode != 'enforce')
      or (kubegate_lockdown | bool and 'lockdown' not in _kubegate_units)

# In a run without control planes there may be no tunnel yet, and so no ready agent.
- ansible.builtin.import_tasks: ready.yml
  vars:
    daemons: >-
      {{ ['gate', 'tunnel', 'proxy', 'repoint'] + (['agent'] if _kubegate_control_planes else []) }}
  when: not ansible_check_mode
