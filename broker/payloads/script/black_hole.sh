# Tells a node on which every job fails from jobs that fail by themselves.

readonly glidein_quick_seconds=20 # A payload that fails sooner casts doubt on the node.
readonly glidein_quick_limit=$((1000 * glidein_quick_seconds))
glidein_black_hole='' glidein_black_hole_since=''
glidein_quick_failures=0 glidein_next_probe=3 # Both count from the last success.
declare -A glidein_failing_users=()
glidein_probe_status=0   # Of the last test job.
glidein_probe_is_valid=1 # Not if it failed from the start, or jobs have got through where it failed.
glidein_wrapper_is_checked=0

# Prints a line NAME=VALUE for each variable of a job.
job_environment() {
  attribute "$1" Environment | sed -E 's/^"|"$//g; s/\\"/"/g' | grep -aoE "([^ ']|'[^']*')+" |
    sed -nE "s/'((''|[^'])*)'/\1/g; s/''/'/g; /^[A-Za-z_]\w*=/p"
}

# probe JOB_AD MACHINE_AD: runs a command that cannot fail, as the starter would run that job.
probe() {
  local folder=$glidein_dir/probe
  chmod -R u+rwX "$folder" 2>/dev/null
  rm -rf "$folder"
  { mkdir "$folder" && cp "$1" "$folder/.job.ad" && cp "$2" "$folder/.machine.ad"; } 2>output || return
  # In a file, since a job's variables can be secret.
  {
    printf '%s\n' {_CONDOR_SCRATCH_DIR,_CONDOR_JOB_IWD,TMPDIR,TMP,TEMP}="$folder"
    job_environment "$1"
    printf '%s\n' BATCH_SYSTEM=HTCondor _CONDOR_SLOT=slot1_1 _CONDOR_JOB_AD="$folder/.job.ad" \
      _CONDOR_MACHINE_AD="$folder/.machine.ad" _CONDOR_WRAPPER_ERROR_FILE="$folder/.job_wrapper_failure"
  } >probe.env
  # shellcheck disable=SC2016  # For the inner shell.
  run_and_watch $glidein_quick_seconds "$BASH" -pc \
    'mapfile -t <probe.env && cd "$0" && { export "${MAPFILE[@]}"; exec "$@"; }' "$folder" \
    ${glidein_wrapper:+"$glidein_wrapper"} /bin/sh -c 'exit 0'
}

# probe_node JOB_AD MACHINE_AD. A wrapper may rightly refuse one job, so it also tries
# the last one that succeeded, or else a plain one. A test job that is only slow has not failed.
probe_node() {
  local plain='ClusterId|ProcId|GlobalJobId|Owner|User|JobUniverse|Iwd|Cmd|Request(Cpus|Memory|Disk)' other=succeeded.ad
  probe "$1" "$2"
  glidein_probe_status=$?
  if ((glidein_probe_status && glidein_probe_status != 124)); then
    [[ -s $other ]] || { other=plain.ad && grep -aE "^($plain) = " "$1" >"$other"; }
    probe "$other" "$2" && glidein_probe_status=0
  fi
  ((glidein_probe_status != 124)) || glidein_probe_status=0
  ((glidein_probe_status == 0))
}

describe_probe() {
  echo "jobs fail at once, and so does a test job, with status $glidein_probe_status$(last_output | sed 's/^./: &/')"
}

# check_wrapper_once JOB_AD MACHINE_AD. A wrapper may need a real job, so only those can show that it is broken.
check_wrapper_once() {
  [[ $glidein_wrapper ]] && ((!glidein_wrapper_is_checked)) || return 0
  glidein_wrapper_is_checked=1
  probe_node "$1" "$2" && return
  glidein_probe_is_valid=0
  describe_probe >wrapper_in_doubt
}

# note_outcome OUTCOME MILLISECONDS USER JOB_AD
note_outcome() {
  is_count "$2" || return
  if [[ $1 == succeeded ]] || (($2 >= glidein_quick_limit)); then
    ((glidein_probe_status == 0)) || glidein_probe_is_valid=0
  fi
  if [[ $1 == succeeded ]]; then
    glidein_quick_failures=0 glidein_next_probe=3 glidein_failing_users=()
    mv -f "$4" succeeded.ad
  elif [[ $1 == failed ]] && (($2 < glidein_quick_limit)); then
    ((glidein_quick_failures += 1))
    [[ ! $3 ]] || glidein_failing_users[$3]=1
    mv -f "$4" failed.ad || : >failed.ad
  fi
}

has_lasting_payload() {
  local began
  for began in "${glidein_began[@]}"; do ((glidein_age - began >= glidein_quick_limit)) && return; done
  return 1
}

declare_black_hole() {
  glidein_black_hole="the node $HOSTNAME is a black hole: $1" glidein_black_hole_since=$glidein_time
  say "$glidein_black_hole"
}

# A job that exits with another status than the test job has failed for another reason.
fails_like_probe() {
  local status
  status=$(attribute "$1" ExitCode)
  ! is_count "$status" || ((status == glidein_probe_status))
}

# No starter gets an answer meanwhile.
check_for_black_hole() {
  [[ $glidein_black_hole ]] && return
  if [[ -s handed_back ]]; then
    declare_black_hole "$(last_line handed_back)"
  elif ((glidein_quick_failures >= 6 && ${#glidein_failing_users[@]} >= 3)) && ! has_lasting_payload; then
    declare_black_hole "$glidein_quick_failures jobs of ${#glidein_failing_users[@]} users failed at once, and none succeeded"
  elif ((glidein_probe_is_valid && glidein_quick_failures >= glidein_next_probe)); then
    glidein_next_probe=$((glidein_quick_failures + 3))
    cp failed.ad probed.ad # More can fail during the test.
    ! probe_node probed.ad machine.ad && fails_like_probe probed.ad && declare_black_hole "$(describe_probe)"
  fi
}
