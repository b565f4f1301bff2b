# A unit outlasts every other change of setup's, so the units say whether any is in force.
# One that runs another installation, such as pipx's, does not need this package.
ours=$(readlink -f @@prefix/bin/kubegate || true)
needed=
for unit in /etc/systemd/system/kubegate-*.service; do
    [ -f "$unit" ] || continue
    program=$(sed -n 's/^ExecStart=\([^ ]*\).*/\1/p' "$unit" | tail -n 1)
    if [ ! -x "$program" ] || [ "$(readlink -f "$program")" = "$ours" ]; then
        needed="$needed $(basename "$unit" .service)"
    fi
done
if [ -n "$needed" ]; then
    role=worker
    [ ! -f /etc/kubernetes/manifests/kube-apiserver.yaml ] || role=control-plane
    case $needed in *gate-gate* | *gate-tunnel*) role=control-plane ;; esac
    cat >&2 <<END
kubegate: not removed, because this node is still set up to run$needed.
Without them an API server would be left on loopback, or a node without its way to one.
Follow "Removing" in docs/install.md, which on this node ends with:
    kubegate setup $role --undo --apply
END
    exit 1
fi
