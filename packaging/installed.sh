# shellcheck shell=sh
systemd-sysusers /usr/lib/sysusers.d/pilot-broker.conf
# No package owns these folders, so that none removes them. One that exists may belong to another account.
for folder in /var/lib/pilot-broker /var/lib/pilot-broker-work; do
  [ -e $folder ] || install -d -m 700 -o pilot-broker -g pilot-broker $folder
done
if [ -d /run/systemd/system ]; then systemctl daemon-reload || true; fi
for file in /etc/systemd/system/pilot-broker.service /usr/local/bin/pilot-broker; do
  if [ -f $file ]; then
    echo "pilot-broker: $file is used in place of this package's. See /usr/share/doc/pilot-broker/docs/install.md." >&2
  fi
done
