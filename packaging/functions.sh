# shellcheck shell=sh
set_up() {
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
}

stopped=/run/pilot-broker.stopped-for-upgrade

# The daemon imports modules and starts workers while it runs, so it must not see another version's files.
stop_for_upgrade() {
  [ -d /run/systemd/system ] || return 0
  case $(systemctl show --property=ActiveState --value pilot-broker.service) in
  active | activating | reloading)
    touch $stopped
    systemctl stop pilot-broker.service || true
    ;;
  esac
}

start_after_upgrade() {
  [ -e $stopped ] || return 0
  rm $stopped
  systemctl start pilot-broker.service ||
    echo "pilot-broker: the service did not start again, so no pilots are submitted. Run: pilot-broker check" >&2
}
