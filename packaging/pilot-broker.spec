# packaging/build fills this in. The files are complete, and stripping would break the wheels' libraries.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _buildhost localhost
%global _binary_payload w6.zstdio
%global _binary_filedigest_algorithm 8
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: pilot-broker
Version: @VERSION@
Release: @RELEASE@
Summary: Pilot factory for HTCondor, Slurm, LSF, PBS and Kubernetes
License: Apache-2.0
# The bundled libraries are for no other package.
AutoReqProv: no
Requires: ca-certificates, glibc >= 2.34, libgcc, libstdc++ >= 11, util-linux
Requires(pre): coreutils, systemd
Requires(post): coreutils, systemd
Requires(preun): systemd
Requires(postun): systemd
Suggests: openssh-clients

%description
Keeps pilot jobs queued at compute sites in step with demand, within limits.
It carries its own Python.

%install
mkdir -p %{buildroot}
cp -al %{staged}/. %{buildroot}

%pre
# @FUNCTIONS@
if [ "$1" != 1 ]; then stop_for_upgrade; fi

%post
# @FUNCTIONS@
set_up

%posttrans
# @FUNCTIONS@
start_after_upgrade

%preun
if [ "$1" = 0 ]; then
  if [ -d /run/systemd/system ]; then systemctl stop pilot-broker.service || true; fi
  systemctl --no-reload --quiet disable pilot-broker.service || true
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || true; fi

%files
%defattr(-,root,root,-)
%dir /etc/pilot-broker
%config(noreplace) /etc/pilot-broker/broker.toml
/usr/bin/pilot-broker
/usr/lib/pilot-broker
/usr/lib/systemd/system/pilot-broker.service
/usr/lib/sysusers.d/pilot-broker.conf
/usr/share/pilot-broker
%doc /usr/share/doc/pilot-broker
