# As python_clients.py, for Ansible's kubernetes.core. It has no module that watches.
- hosts: localhost
  gather_facts: false
  ignore_errors: true
  tasks:
    - kubernetes.core.k8s_info: {kind: Pod, namespace: default}
      register: pods
    - kubernetes.core.k8s_log: {name: web, namespace: default}
      register: logs
    - kubernetes.core.k8s_exec: {pod: web, namespace: default, command: echo from exec}
      register: run
    - ansible.builtin.copy:
        dest: "{{ results_file }}"
        content: "{{ results | to_json }}"
      vars:
        results:
          list: "{{ {'error': pods.msg} if pods is failed else pods.resources | map(attribute='metadata.name') }}"
          logs: "{{ {'error': logs.msg} if logs is failed else logs.log | trim }}"
          exec: "{{ {'error': run.msg} if run is failed else run.stdout | trim }}"
