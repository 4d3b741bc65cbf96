# The glidein's life, from its start to its last words.

leave_at_deadline() {
  ((glidein_time < glidein_to_die)) && return
  ((glidein_time < glidein_dies)) && leave fine "it reached the deadline that the broker set"
  leave fine "it reached its wall time"
}

leave_if_retired() {
  ((glidein_time < glidein_to_retire)) && return
  ((glidein_time < glidein_token_retires)) ||
    leave fine "it retired, since its token ends at $(token_end_text) and no newer one has reached it"
  ((glidein_time < glidein_retires)) && leave fine "it retired at the broker's order"
  leave fine "it retired ahead of its wall time"
}

leave_as_idle() { leave fine "it left at the broker's order, since it was idle"; }

leave_if_unwanted() {
  local idle=$((glidein_age - glidein_idle_since))
  # An order to retire may have been withdrawn since the last look.
  ((glidein_time >= glidein_to_retire && glidein_time < glidein_retires)) && look_for_order_after 500
  look_for_order_after $((1000 * glidein_interval))
  update_policy
  # A schedd takes a moment to send the next job on a claim. If it finds no startd, that job is stuck a while.
  is_idle && ! has_starter && ((idle >= 500)) || return
  leave_if_retired
  ((idle < 1000 * glidein_idle_timeout)) || leave fine "it left for lack of work"
  [[ $glidein_leave_if_idle == true ]] && ((glidein_looked_at > glidein_idle_since)) && leave_as_idle
}

serve() {
  while is_running; do
    watch_payloads
    leave_at_deadline
    check_for_black_hole
    answer_starters
    if is_idle; then leave_if_unwanted; else look_for_order_after $((10000 * glidein_interval)); fi
    follow_batch_system
    follow_token
    update_policy
    publish_if_due
    announce_policy
    print_work_if_due
    if has_request; then
      sleep_or_wake 0.01 # Another wait may have taken its signal.
    elif ((glidein_age - glidein_asked_at < 60000)); then
      sleep_or_wake 0.1 # Only short payloads need their ends timed closely.
    else
      sleep_or_wake 0.5
    fi
  done
  check_startd
  grep -qs 'No resources have been claimed' log/StartLog* && leave fine "it left for lack of work"
  leave fine "it was told to leave by its pool"
}

# shellcheck disable=SC2329  # The EXIT trap calls it.
clean_up() {
  local starter
  trap '' TERM INT HUP USR1 USR2 XCPU
  reset_shell
  exec 1>&"$glidein_stdout" 2>&"$glidein_stderr"
  [[ $glidein_child ]] && end_process "$glidein_child" TERM 7
  count_time
  glidein_is_draining=1
  if [[ $glidein_master ]]; then
    stop_htcondor
    count_time
    for starter in "${!glidein_began[@]}"; do end_payload "$starter" 2>/dev/null; done
  fi
  [[ $glidein_black_hole ]] && glidein_ending=(black_hole "$glidein_black_hole")
  if [[ $glidein_dir ]]; then
    [[ ${glidein_ending[0]} == fine ]] || tail -n 25 "$glidein_dir"/log/{Master,Start}Log 2>/dev/null
    cd / && chmod -R u+rwX "$glidein_dir" 2>/dev/null
    rm -rf "$glidein_dir"
  fi
  say "ended" # Also ends a line that a setup command left open.
  count_time
  print_work 1
  printf 'glidein: %s\n' "${glidein_ending[1]//$'\n'/ }" >&2
  exit "${glidein_status[${glidein_ending[0]}]}"
}

trap clean_up EXIT
for glidein_signal in TERM INT HUP USR1 USR2 XCPU; do
  # shellcheck disable=SC2064  # The name is meant to be filled in now.
  trap "leave fine 'it was told to leave (SIG$glidein_signal)'" "$glidein_signal"
done

say "started on $HOSTNAME as job ${PILOT_JOB_ID:-unknown}"
run_setup
glidein_ending=(htcondor "the script ended unexpectedly")
check_node
size_slot
read_granted_time
take_token
take_key
validate
find_htcondor
prepare_htcondor
take_token # Again, since the steps above can take long.
look_for_order with_timeout
update_policy
leave_at_deadline
leave_if_retired
[[ $glidein_leave_if_idle == true ]] && leave_as_idle
start_htcondor
join_pool
serve
