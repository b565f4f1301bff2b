"""A hosted control plane beyond the example: real tokens, the other transports, and OIDC."""

import json
import time

import pytest
import yaml

from tests.cluster import hosted
from tests.cluster.hosted import AGENTS, DEFAULT
from tests.lab import node, wait_for
from tests.lab.tenant import TUNNEL_NAME, pod_spec, slowly
from tests.lab.webhooks import register_webhook
from tests.tunnel.hosted import log_in

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PKI = "/etc/kubernetes/pki"


def egress_of(manifests):
    (config_map,) = (each for each in manifests if each["kind"] == "ConfigMap")
    return config_map["data"]


def use_tcp_and_oidc(tenant, manifests):
    spec, files = pod_spec(manifests), egress_of(manifests)
    tls = {
        "caBundle": f"{PKI}/ca.crt",
        "clientCert": f"{PKI}/apiserver-kubelet-client.crt",
        "clientKey": f"{PKI}/apiserver-kubelet-client.key",
    }
    egress = yaml.safe_load(files["egress.yaml"])
    transport = {"tcp": {"url": "https://127.0.0.1:8131", "tlsConfig": tls}}
    egress["egressSelections"][0]["connection"]["transport"] = transport
    issuer = {
        "url": hosted.ISSUER,
        "audiences": ["kubernetes"],
        "certificateAuthority": tenant.ca.cert.read_text(),
        "egressSelectorType": "cluster",
    }
    authentication = {
        "apiVersion": "apiserver.config.k8s.io/v1beta1",
        "kind": "AuthenticationConfiguration",
        "jwt": [{"issuer": issuer, "claimMappings": {"username": {"claim": "sub", "prefix": ""}}}],
    }
    files |= {"egress.yaml": json.dumps(egress), "oidc.yaml": json.dumps(authentication)}
    spec["containers"][0]["command"].append(
        "--authentication-config=/etc/kubernetes/egress/oidc.yaml"
    )
    tunnel = spec["initContainers"][0]
    tunnel["args"] = [flag for flag in tunnel["args"] if not flag.startswith("--socket")]
    tunnel["args"] += ["--egress-listen=127.0.0.1", "--egress-client=kube-apiserver-kubelet-client"]


@pytest.fixture(scope="module")
def tenant():
    with hosted.hosted_tenant(adjust=use_tcp_and_oidc) as tenant:
        hosted.install_agents(tenant, "DaemonSet")
        await_webhook(tenant)
        yield tenant


def await_webhook(tenant):
    for at in tenant.replicas().values():
        wait_for("the webhook", slowly(lambda at=at: hosted.call_webhook(tenant, at)), 120)


def token_for(tenant, namespace, account, pod=None, audience="kubegate"):
    spec = {"audiences": [audience]}
    if pod:
        spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": pod}
    answer = tenant.api(f"{namespace}/serviceaccounts/{account}/token", {"spec": spec})
    return answer["status"]["token"]


def answer_to(tenant, token, kind="node"):
    context = tenant.ca.client_context(alpn=["kubegate.1"])
    context.check_hostname = False  # The name is only for the ingress.
    sock = tenant.hosting.host("client").connect(tenant.ingress.ip, 443, timeout=30)
    return log_in(context.wrap_socket(sock, server_hostname=TUNNEL_NAME), token, kind)


def token_reviews(tenant):
    lines = (
        line
        for at in tenant.replicas().values()
        for line in tenant.api("/metrics", at=at).splitlines()
        if line.startswith("apiserver_request_total{")
    )
    return sum(float(line.rpartition(" ")[2]) for line in lines if "tokenreviews" in line)


def test_the_tcp_transport_carries_everything(tenant):
    hosted.assert_everything_works(tenant)


def test_an_issuer_is_reached_by_its_in_cluster_name(tenant):
    token = hosted.SIGNER.sign(hosted.ISSUER, lifetime=3600, aud="kubernetes")
    for at in tenant.replicas().values():

        def review(at=at):
            path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
            return tenant.api(path, {}, at=at, token=token)

        assert wait_for("a login", review, 120)["status"]["userInfo"]["username"] == "alice"


def test_only_the_token_of_an_agents_pod_gets_a_link(tenant):
    pod = next(iter(hosted.agent_pods(tenant)))
    own = token_for(tenant, AGENTS, "kubegate-agent", pod)
    assert answer_to(tenant, own) == "200 OK"
    refused = {
        "without --relay": (own, "relay"),
        "not for the audience": (token_for(tenant, AGENTS, "kubegate-agent", pod, "other"),),
        "bound to no pod": (token_for(tenant, AGENTS, "kubegate-agent"),),
        "not the tunnel's --agent-service-account": (token_for(tenant, DEFAULT, "default", "web"),),
    }
    for reason, login in refused.items():
        assert reason in answer_to(tenant, *login)
    assert token_reviews(tenant) == 0
    review = {"spec": {"token": own, "audiences": ["kubegate"]}}
    tenant.api("/apis/authentication.k8s.io/v1/tokenreviews", review)
    assert token_reviews(tenant) == 1


def test_a_relays_token_names_a_node_but_proves_none_and_ends_with_its_pod(tenant):
    manifest = node.pod_manifest("stray", "t1", "sleep 3600", serviceAccountName="kubegate-agent")
    manifest["spec"]["containers"][0]["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 1,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    tenant.api(f"{AGENTS}/pods", manifest)
    token = wait_for("a token", lambda: token_for(tenant, AGENTS, "kubegate-agent", "stray"))
    wait_for("a login", lambda: answer_to(tenant, token, "relay") == "200 OK")
    wait_for("a refusal", lambda: "only a DaemonSet's pod" in answer_to(tenant, token))
    tenant.api(f"{AGENTS}/pods/stray?gracePeriodSeconds=0", method="DELETE")
    deleted_at = time.monotonic()
    wait_for("a refusal", lambda: "or been deleted" in answer_to(tenant, token, "relay"))
    print(f"the token was refused {time.monotonic() - deleted_at:.2f} s after the deletion")


def test_the_sidecar_is_process_1_without_root_or_a_writable_root(tenant):
    script = "import os; print(os.getuid(), os.statvfs('/').f_flag & os.ST_RDONLY, "
    script += "open('/proc/1/cmdline').read().split(chr(0))[3])"
    command = ("-c", "tunnel", "--", "/opt/kubegate/libexec/kubegate", "-c", script)
    replica = next(iter(tenant.replicas()))
    assert tenant.hosting.kubectl("exec", replica, *command).stdout == "65532 1 tunnel\n"


def test_the_admin_port_is_reached_by_port_forward_alone(tenant):
    replica, address = next(iter(tenant.replicas().items()))
    kubectl = ["kubectl", f"--kubeconfig={tenant.hosting.admin_kubeconfig}"]
    metrics = hosted.forwarded_page(tenant, kubectl, replica, 8181, "/metrics")
    assert "\nkubegate_tunnel_links 2.0\n" in metrics
    with pytest.raises(ConnectionRefusedError):
        tenant.hosting.host("client").connect(address, 8181)


def test_no_webhook_call_fails_over_tcp_while_the_agents_restart(tenant):
    with hosted.no_webhook_call_fails(tenant):
        hosted.restart(tenant.api, hosted.agents_path("DaemonSet"))
        hosted.await_agents(tenant, "DaemonSet")


def test_new_replicas_are_found_though_their_leases_need_a_webhook(tenant):
    """They use the GRPC mode, for the next test."""
    selector = {"matchLabels": {"kubernetes.io/metadata.name": "kubegate"}}
    register_webhook(tenant, "auth/dex", "leases", namespaceSelector=selector)
    manifests = tenant.manifests()
    files = egress_of(manifests)
    files["egress.yaml"] = files["egress.yaml"].replace("HTTPConnect", "GRPC")
    tenant.apply(manifests)
    tenant.await_replicas()

    def holders():
        leases = tenant.api("/apis/coordination.k8s.io/v1/namespaces/kubegate/leases")["items"]
        return {lease["spec"]["holderIdentity"] for lease in leases}

    wait_for("the new Leases alone", slowly(lambda: holders() == tenant.replicas().keys()), 180)
    await_webhook(tenant)


def test_no_webhook_call_fails_while_the_agents_move_to_the_hosts_network(tenant):
    settings = ("agent.hostNetwork=true", "agent.declaredNodePorts=true")
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    tenant.api(AGENTS, {"metadata": {"labels": labels}}, method="PATCH")
    with hosted.no_webhook_call_fails(tenant):
        hosted.install_agents(tenant, "DaemonSet", *settings)
    hosted.assert_everything_works(tenant)

    manifest = node.pod_manifest("host", "t2", node.WEB_SERVER, hostNetwork=True, ports=[8080])
    tenant.api(f"{DEFAULT}/pods", manifest)
    page = wait_for("a page", slowly(lambda: tenant.api("/api/v1/nodes/t2:8080/proxy/")), 120)
    assert page == "hello from host\n"
