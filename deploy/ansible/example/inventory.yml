# Paths are relative to this file. docs/ansible.md describes every variable.
all:
  vars:
    kubegate_deb: kubegate_0.2.0_amd64.deb
    kubegate_rpm: kubegate-0.2.0-1.x86_64.rpm
    kubegate_load_balancers: [192.0.2.2]
    kubegate_pod_cidrs: [10.244.0.0/16]
    kubegate_public_key: signing.key.pub
    kubegate_balancer_tasks: haproxy.yml
    haproxy_backend: kube-apiserver
  children:
    kubegate_control_planes:
      hosts:
        cp[1:3].example.com:
    kubegate_workers:
      hosts:
        w[001:200].example.com:
    balancers:
      hosts:
        lb.example.com:
