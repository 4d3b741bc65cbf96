# Starts HTCondor, waits for it to join the pool, stops it, and keeps the slot's ad up to date.

glidein_master='' glidein_startd='' glidein_cron_pipe=''
glidein_wake='' glidein_to_timer='' glidein_from_timer=''
glidein_published_at=0 glidein_published_counts='' glidein_published_policy=''
glidein_announced_policy='' glidein_reconfigured=''

start_htcondor() {
  local limit=0 # None. It ends HTCondor even if this shell is killed.
  ((glidein_granted_end == glidein_never)) || limit=$((glidein_granted_end - glidein_time))
  write_program cron_job "$(declare -p PATH)" "cd ${glidein_dir@Q} && echo \$\$ >cron_job.pid && exec cat <>cron_pipe"
  timeout --foreground -s QUIT -k 25 "$limit" "$glidein_release/sbin/condor_master" -f \
    </dev/null >log/output 2>&1 {glidein_stdout}>&- {glidein_stderr}>&- &
  glidein_master=$! glidein_announced_policy=$glidein_policy
  exec {glidein_cron_pipe}<>cron_pipe
  start_timer
  publish
}

# The timer is a process of its own. On a busy node the time can run out before `read -t` has begun,
# and then bash 5.2 blocks random signals for good, such as SIGCHLD and SIGTERM. It ends when this shell does.
start_timer() {
  exec {glidein_wake}<>wake {glidein_to_timer}<>timer
  exec {glidein_from_timer}< <(
    exec <timer 2>/dev/null {glidein_to_timer}>&- {glidein_stdout}>&- {glidein_stderr}>&-
    cd / && while read -r seconds; do
      read -rt "$seconds" -n 1 -u "$glidein_wake" _
      echo
    done
  )
}

# sleep_or_wake SECONDS: sleeps, unless a starter asks for an answer. If the timer was killed, it starts another.
sleep_or_wake() {
  echo "$1" >&"$glidein_to_timer"
  read -ru "$glidein_from_timer" _ && return
  exec {glidein_wake}>&- {glidein_to_timer}>&- {glidein_from_timer}<&-
  sleep "$1"
  start_timer
}

# run_and_watch SECONDS COMMAND...: like with_timeout, but payloads' ends and the wall time do not wait for it.
run_and_watch() {
  local began
  count_time
  began=$glidein_age
  start_child "${1}s" "${@:2}"
  while is_alive "$glidein_child"; do
    if ((glidein_age - began > 1000 * ($1 + 10))); then
      end_process "$glidein_child" TERM 1
      glidein_child=''
      return 124
    fi
    if ((glidein_age - began < 500)); then sleep_or_wake 0.02; else sleep_or_wake 0.1; fi
    watch_payloads
    leave_at_deadline
  done
  await_child "${1}s"
}

# The master would outlive its startd, or start another.
is_running() {
  [[ $glidein_startd ]] ||
    glidein_startd=$(sed -n '/Started DaemonCore process.*startd/{s/.* = //p;q}' log/MasterLog 2>/dev/null)
  is_alive "$glidein_master" && is_alive "${glidein_startd:-$glidein_master}"
}

is_unread() { read -rt 0 -u "$glidein_cron_pipe" _; }

# The startd reads the pipe as a cron job's output, and sends it on with each slot's next update.
publish() {
  is_unread && return # A full pipe would block.
  describe_work 0
  printf '%s\n' "$glidein_policy" "GLIDEIN_Work = \"$glidein_work\"" - >&"$glidein_cron_pipe"
  glidein_published_at=$glidein_age glidein_published_counts="$glidein_jobs $glidein_used_cpus"
  glidein_published_policy=$glidein_policy
}

# The negotiator must hear of a new policy soon, and up to HTCondor 24.0 only a reconfiguration sends every ad.
# A slot that is deleted while the startd then reconnects stays in the collector, so this waits for a quiet moment.
announce_policy() {
  [[ $glidein_published_policy != "$glidein_announced_policy" && $glidein_startd ]] && ! is_unread || return 0
  ((glidein_age - glidein_asked_at >= 2000 && glidein_age - glidein_idle_since >= 2000)) || return 0
  glidein_announced_policy=$glidein_published_policy glidein_reconfigured=1
  kill -HUP "$glidein_startd"
}

publish_if_due() {
  if [[ $glidein_policy != "$glidein_published_policy" || "$glidein_jobs $glidein_used_cpus" != "$glidein_published_counts" ]] ||
    ((glidein_age - glidein_published_at >= 1000 * glidein_interval)); then
    publish
  fi
}

# shellcheck disable=SC2329  # The EXIT trap calls it.
stop_htcondor() {
  local cron_job
  # A startd that finds a cron job running takes five seconds longer to exit.
  read -r cron_job <cron_job.pid && end_process "$cron_job" TERM 1
  end_process "$glidein_master" QUIT 30
  [[ $glidein_reconfigured ]] || return 0
  # By name, since a constraint would make the collector's main process walk all its ads.
  timeout -s KILL 2 "$glidein_release/bin/condor_status" -constraint "UidDomain == \"$glidein_name\"" \
    -long -attributes Name,MyAddress >left.ads && [[ -s left.ads ]] &&
    timeout -s KILL 2 "$glidein_release/sbin/condor_advertise" -multiple INVALIDATE_STARTD_ADS left.ads >/dev/null
} 2>/dev/null

# Takes the slot's size from the collector, since HTCondor may have detected it.
is_listed() {
  local cpus memory disk gpus retires system
  run_and_watch 20 "$glidein_release/bin/condor_status" -constraint "UidDomain == \"$glidein_name\"" \
    -af UidDomain 'int(TotalCpus)' TotalMemory 'int(TotalSlotDisk)' 'int(TotalGPUs ?: 0)' \
    GLIDEIN_ToRetire OpSysAndVer PartitionableSlot &&
    read -r _ cpus memory disk gpus retires system _ <<<"$(grep -a "^$glidein_name .* true$" output)" &&
    is_count "$cpus" && is_count "$memory" && is_count "$disk" && is_count "$gpus" || return
  glidein_slot_cpus=$cpus glidein_slot_memory=$memory glidein_slot_disk=$disk glidein_slot_gpus=$gpus
  glidein_system=$system
  # On a busy node the first ad can leave before the cron job has run. Without its policy it matches no job.
  is_count "$retires" || glidein_announced_policy=''
}

has_sent_ads() {
  local log=''
  read -rd '' log <log/StartLog
  [[ $log == *'Initial update sent'* ]]
} 2>/dev/null

# Waits five minutes for a slow node, but only half a minute once the collector has failed it.
join_pool() {
  local began=$glidein_age next_query=0 pokes=0 waited trouble=''
  while :; do
    watch_payloads
    leave_at_deadline
    follow_token
    waited=$((glidein_age - began))
    if ! is_idle; then
      is_listed # Though it may not be allowed to read, a job shows that it has joined.
      break
    elif ((waited >= next_query)) && { ((waited >= 10000)) || has_sent_ads; }; then
      is_listed && break
      next_query=$((waited + waited / 8))
    fi
    if ! is_running || ((waited >= 30000)); then
      trouble=$(last_line log/StartLog 'DENIED|AUTHENTICATE:|[Ff]ailed to (connect|start)|attempt to connect|Can.t (find|resolve)')
      is_running || [[ $trouble ]] || check_startd
      if [[ $trouble ]] || ! is_running || ((waited >= 300000)); then
        leave_if_token_expired
        leave never_joined "it never joined the pool at $glidein_collector: ${trouble:-the collector does not list its slot}"
      fi
    fi
    # Its first update is due at the next full second, but a startd that nothing wakes sleeps past that.
    [[ -e cron_job.pid ]] && ((next_query == 0 && pokes++ < 30)) && publish
    sleep_or_wake "$((waited >= 30000)).05"
  done
  [[ $glidein_gpus && $glidein_slot_gpus == 0 ]] && leave node "HTCondor finds no GPUs on the node"
  end_startup
  glidein_idle_since=$glidein_age
  say "joined the pool at $glidein_collector as $glidein_name"
  print_work 0 "0 0"
  publish
}

check_startd() {
  grep -qsE 'EXITING WITH STATUS (0|99)$' log/StartLog && return
  [[ $glidein_gpus ]] && grep -qs 'Ran out of system resources' log/StartLog &&
    leave node "HTCondor finds fewer GPUs on the node than the pilot's $glidein_gpus"
  cat log/output log/MasterLog log/StartLog >output 2>/dev/null
  leave htcondor "HTCondor stopped by itself: $(last_line output 'ERROR|[Ee]rror|died due to|exited with status')"
}
