# Switches the HAProxy on each host of the group `balancers`. `haproxy_backend` names its backend
# for the API servers, which has `option httpchk GET /readyz`, and server lines such as:
#
#     server cp1 192.0.2.11:6443 check check-ssl verify none
#
# Each gets two more options, and loses them again on the way back. Nothing else changes.

- name: Write HAProxy's server lines
  vars:
    options: " send-proxy-v2 port 9443"
    lacking_them: '^([ \t]*server[ \t](?![^\n#]*send-proxy)[^\n#]*?)([ \t]*(?:#[^\n]*)?)$'
    having_them: '^([ \t]*server[ \t][^\n#]*?){{ options }}\b()'
  ansible.builtin.replace:
    path: /etc/haproxy/haproxy.cfg
    after: '(?:\A|\n)[ \t]*(?:backend|listen)[ \t]+{{ haproxy_backend | regex_escape }}(?=\s)'
    before: '(?:\n[ \t]*(?:backend|listen|frontend|defaults|peers|resolvers|ring)\s|\Z)'
    regexp: "{{ lacking_them if kubegate_to_gates else having_them }}"
    replace: '\1{{ options if kubegate_to_gates else "" }}\2'
    validate: haproxy -c -f %s
  register: haproxy_edit
  failed_when: haproxy_edit is failed or 'did not match' in haproxy_edit.msg | default('')
  delegate_to: "{{ item }}"
  loop: "{{ groups.balancers }}"

# Also if the file was right already, since an earlier run may have ended between the two tasks.
- name: Reload HAProxy
  ansible.builtin.systemd:
    name: haproxy
    state: reloaded
  delegate_to: "{{ item }}"
  loop: "{{ groups.balancers }}"
