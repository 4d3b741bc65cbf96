# Tells a node on which every job fails from jobs that fail by themselves.

readonly glidein_quick=20000 # A payload that fails within so many milliseconds casts doubt on the node.
glidein_black_hole='' glidein_black_hole_since=''
glidein_quick_failures=0 glidein_next_probe=3 # Both count from the last success.
declare -A glidein_failing_users=()
glidein_trial=''       # The starter of a payload that runs alone, since the wrapper failed the probe.
glidein_probe_fails='' # How it failed then.
glidein_probe_is_fair=1

# probe JOB_AD MACHINE_AD: runs a command that cannot fail, as the starter would run that job.
probe() {
  local folder=$glidein_dir/probe
  chmod -R u+rwX "$folder" 2>/dev/null
  rm -rf "$folder"
  { mkdir "$folder" && cp "$1" "$folder/.job.ad" && cp "$2" "$folder/.machine.ad"; } 2>output || return
  # shellcheck disable=SC2016  # For the inner shell.
  while_watching 1m "$BASH" -c 'cd "$0" && exec env "$@"' "$folder" BATCH_SYSTEM=HTCondor _CONDOR_SLOT=slot1_1 \
    {_CONDOR_SCRATCH_DIR,_CONDOR_JOB_IWD,TMPDIR,TMP,TEMP}="$folder" _CONDOR_JOB_AD="$folder/.job.ad" \
    _CONDOR_MACHINE_AD="$folder/.machine.ad" _CONDOR_WRAPPER_ERROR_FILE="$folder/.job_wrapper_failure" \
    ${glidein_wrapper:+"$glidein_wrapper"} /bin/sh -c 'exit 0'
}

# Sets glidein_probe_fails. A wrapper may rightly refuse what one job asks for, so a plain job is tried too.
probe_node() {
  local plain='ClusterId|ProcId|GlobalJobId|Owner|User|JobUniverse|Iwd|Cmd|Request(Cpus|Memory|Disk)' status
  glidein_probe_fails=''
  probe "$1" "$2" && return
  grep -aE "^($plain) = " "$1" >plain.ad
  probe plain.ad "$2" && return
  status=$?
  glidein_probe_fails="so does a test job, with status $status$(last_output | sed 's/^./: &/')"
}

# check_wrapper_once STARTER JOB_AD MACHINE_AD. Else a bad wrapper would cost a job for each core.
check_wrapper_once() {
  [[ $glidein_wrapper ]] && ((glidein_jobs == 0)) || return 0
  probe_node "$2" "$3"
  [[ ! $glidein_probe_fails ]] || glidein_trial=$1 glidein_next_probe=1
}

# note_outcome OUTCOME MILLISECONDS USER JOB_AD
note_outcome() {
  if [[ $1 == succeeded ]]; then
    [[ ! $glidein_probe_fails ]] || glidein_probe_is_fair=0 # Jobs pass where it does not.
    glidein_quick_failures=0 glidein_next_probe=3 glidein_failing_users=()
  elif [[ $1 == failed ]] && is_count "$2" && (($2 < glidein_quick)); then
    ((glidein_quick_failures += 1))
    [[ ! $3 ]] || glidein_failing_users[$3]=1
    cp "$4" failed.ad || : >failed.ad
  fi
}

has_lasting_payload() {
  local began
  for began in "${glidein_began[@]}"; do ((glidein_age - began >= glidein_quick)) && return; done
  return 1
}

declare_black_hole() {
  glidein_black_hole="the node $HOSTNAME is a black hole: $1" glidein_black_hole_since=$glidein_time
  say "$glidein_black_hole"
}

# No starter gets an answer meanwhile.
judge_node() {
  [[ $glidein_black_hole ]] && return
  if ((glidein_quick_failures >= 6 && ${#glidein_failing_users[@]} >= 3)) && ! has_lasting_payload; then
    declare_black_hole "$glidein_quick_failures jobs of ${#glidein_failing_users[@]} users failed at once, and none succeeded"
  elif ((glidein_probe_is_fair && glidein_quick_failures >= glidein_next_probe)); then
    glidein_next_probe=$((glidein_quick_failures + 3))
    probe_node failed.ad machine.ad
    [[ ! $glidein_probe_fails ]] || declare_black_hole "jobs fail at once, and $glidein_probe_fails"
  fi
  if [[ $glidein_trial ]] && { [[ ! ${glidein_began[$glidein_trial]} ]] || has_lasting_payload; }; then
    glidein_trial=''
  fi
}
