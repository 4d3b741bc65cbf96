# The broker's orders, and the policy by which the slot takes payloads.

readonly glidein_time_to_leave=5 # Seconds.
glidein_retire_at='' glidein_end_by='' glidein_leave_if_idle=''
glidein_min_cpus=0 glidein_min_memory=0 glidein_min_gpus=0
glidein_looked_at=0 glidein_pool_answers=1
glidein_order=''

# The part of START that changes while the glidein runs.
readonly glidein_start_clause="time() < GLIDEIN_ToRetire && $glidein_finishes_in_time \
&& (GLIDEIN_MinCpus == 0 || TARGET.RequestCpus >= GLIDEIN_MinCpus) \
&& (GLIDEIN_MinMemory == 0 || TARGET.RequestMemory >= GLIDEIN_MinMemory) \
&& (GLIDEIN_MinGPUs == 0 || (TARGET.RequestGPUs ?: 0) >= GLIDEIN_MinGPUs)"

# look_for_order RUNNER. Without an answer, the last order stands.
look_for_order() {
  local order ours="PilotOrderFor == \"$glidein_order_for/$glidein_job_id\""
  glidein_pool_answers=0
  [[ $glidein_batch ]] && ours+=" || PilotOrderFor == \"$glidein_order_for/$glidein_batch\""
  "$1" 10 "$glidein_release/bin/condor_status" -master -constraint "$ours" -af 'SealedToken ?: "order"' \
    'int(RetireAt)' 'int(EndBy)' 'LeaveIfIdle =?= true' 'MinCpus ?: 0' 'MinMemory ?: 0' 'MinGPUs ?: 0' &&
    glidein_pool_answers=1
  read_clocks
  glidein_looked_at=$glidein_age
  ((glidein_pool_answers)) || return 0
  order=$(grep -am 1 -E '^order( [0-9a-z]+){3}( (0|[1-9][0-9]{0,9})){3}$' output)
  [[ $glidein_batch ]] && take_sealed_token "$1"
  [[ $order == "$glidein_order" ]] && return
  glidein_order=$order
  read -r _ glidein_retire_at glidein_end_by glidein_leave_if_idle \
    glidein_min_cpus glidein_min_memory glidein_min_gpus <<<"${order:-order undefined undefined false 0 0 0}"
}

# look_for_order_after MILLISECONDS since the last look. A silent collector must not hold up every job.
look_for_order_after() {
  ((glidein_age - glidein_looked_at < (glidein_pool_answers ? $1 : $1 + 10000))) || look_for_order run_and_watch
}

# Sets the two times that hold now, and glidein_policy: the attributes that START reads.
update_policy() {
  glidein_to_retire=$glidein_retires glidein_to_die=$glidein_dies
  if [[ $glidein_order ]]; then
    lower glidein_to_retire "$glidein_retire_at"
    is_count "$glidein_end_by" &&
      lower glidein_to_die $((glidein_end_by > glidein_time_to_leave ? glidein_end_by - glidein_time_to_leave : 0))
    lower glidein_to_retire "$glidein_to_die"
  fi
  lower glidein_to_retire "$glidein_token_retires"
  [[ $glidein_black_hole ]] && lower glidein_to_retire "$glidein_black_hole_since"
  glidein_is_draining=$((glidein_time >= glidein_to_retire ||
    glidein_min_cpus || glidein_min_memory || glidein_min_gpus))
  glidein_policy="GLIDEIN_ToRetire = $glidein_to_retire
GLIDEIN_ToDie = $glidein_to_die
GLIDEIN_MinCpus = $glidein_min_cpus
GLIDEIN_MinMemory = $glidein_min_memory
GLIDEIN_MinGPUs = $glidein_min_gpus"
}

# policy_allows JOB_AD. The startd has evaluated START too, but perhaps before the latest order.
policy_allows() {
  ((glidein_time < glidein_to_retire)) || return
  ((glidein_min_cpus || glidein_min_memory || glidein_min_gpus || glidein_to_die < glidein_dies)) || return 0
  { cat "$1" && echo "$glidein_policy"; } >candidate.ad
  run_and_watch 10 "$glidein_release/bin/condor_status" -ads candidate.ad -af "${glidein_start_clause//TARGET./MY.}"
  ! grep -qx false output
}
