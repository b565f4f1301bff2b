# The tree is finished before rpmbuild sees it: nothing is stripped, compiled or rewritten.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload @@payload
%global _binary_filedigest_algorithm 8
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1

Name: kubegate
Version: @@version
Release: 1
Summary: Gate, tunnel and failover proxy for Kubernetes control planes
License: Apache-2.0, and those in @@prefix/share/licenses
# The libraries inside are private, and must not be offered to other packages.
AutoReqProv: no
Requires: glibc >= @@glibc
Suggests: nftables

%description
@@description.
It brings its own Python. Nothing runs until "kubegate setup" is applied.

%files
%defattr(-,root,root,-)
@@prefix
/usr/bin/kubegate
/usr/share/bash-completion/completions/kubegate
/usr/share/fish/vendor_completions.d/kubegate.fish
/usr/share/zsh/site-functions/_kubegate

# Unlike the script after installing, this one runs once the old release's files have gone.
%posttrans
@@after_install

%preun
[ "$1" = 0 ] || exit 0
@@before_removal
