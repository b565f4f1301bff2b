# Switches the HAProxy on each host of the group `balancers`. Its backend for the API servers has
# `option httpchk GET /readyz`, and server lines such as:
#
#     server cp1 192.0.2.11:6443 check check-ssl verify none

- name: Write HAProxy's server lines
  ansible.builtin.replace:
    path: /etc/haproxy/haproxy.cfg
    regexp: '^([ \t]*server \S+ \S+:6443) .*$'
    replace: >-
      \1 check {{ 'send-proxy-v2 port 9443' if kubegate_to_gates else 'check-ssl verify none' }}
    validate: haproxy -c -f %s
  delegate_to: "{{ item }}"
  loop: "{{ groups.balancers }}"

# Also if the file was right already, since an earlier run may have ended between the two tasks.
- name: Reload HAProxy
  ansible.builtin.systemd:
    name: haproxy
    state: reloaded
  delegate_to: "{{ item }}"
  loop: "{{ groups.balancers }}"
