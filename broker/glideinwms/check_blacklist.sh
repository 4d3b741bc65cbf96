#!/bin/bash
# Fails a pilot whose node is in its entry's nodes.blacklist. glidein_startup.sh passes its settings file.
settings=$1
setting() { sed -n "s/^$1 //p" "$settings" | tail -n 1; }
report=$(setting ERROR_GEN_PATH)

# The first word of each line that is no comment, however it is quoted or saved.
listed=$(LC_ALL=C tr -d '\000' <"$(setting ENTRY_BLACKLIST_FILE)" | LC_ALL=C tr '\r' '\n' |
  LC_ALL=C sed -nE 's/^[^#[:alnum:]:]*([[:alnum:]._:-]*[[:alnum:]]).*/\1/p')
if [[ $listed ]]; then # An empty list costs no name lookup.
  node=$(uname -n)
  for name in "$node" $({ hostname -f; hostname -I; getent ahosts "$node" | cut -d ' ' -f 1; } 2>/dev/null); do
    if grep -qixF -e "$name" <<<"$listed"; then
      "$report" -error check_blacklist.sh WN_Resource "$name is in nodes.blacklist" hostname "$node"
      exit 1
    fi
  done
fi
"$report" -ok check_blacklist.sh
