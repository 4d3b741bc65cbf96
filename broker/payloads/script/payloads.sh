# Payloads as they start and end. Each is known by the process id of its starter.

declare -A glidein_began=() glidein_cpus_of=() glidein_job_of=() glidein_slot_of=()
glidein_idle_since=0

# admit STARTER JOB_AD MACHINE_AD
admit() {
  local cpus job slot
  cpus=$(attribute "$3" Cpus) slot=$(attribute "$3" Name) job=$(attribute "$2" GlobalJobId)
  is_count "$cpus" || cpus=1
  job=${job//\"/} slot=${slot#\"}
  [[ ! -e ended/history.$job ]] || rm -f "ended/history.$job" # Of an earlier try that was handed back.
  [[ -s machine.ad && ! $glidein_wrapper ]] || cp "$3" machine.ad
  cp "$2" "admitted.$1.ad"
  count_time
  ((glidein_jobs += 1, glidein_used_cpus += cpus))
  glidein_began[$1]=$glidein_age glidein_cpus_of[$1]=$cpus glidein_job_of[$1]=$job glidein_slot_of[$1]=${slot%%@*}
}

watch_payloads() {
  local starter
  count_time
  for starter in "${!glidein_began[@]}"; do
    is_alive "$starter" || end_payload "$starter"
  done 2>/dev/null
  update_policy
}

# Prints whether the job succeeded, the milliseconds that it ran and of CPU that it used, and its user.
read_history() {
  awk -F ' = ' '{ ad[$1] = $2 } END {
    printf "%d %.0f %.0f %s\n", (ad["ExitBySignal"] == "false" && ad["ExitCode"] == ad["JobSuccessExitCode"] + 0),
      ad["JobDuration"] * 1000, (ad["RemoteUserCpu"] + ad["RemoteSysCpu"]) * 1000, ad["User"] }' "$1"
}

starter_log() { tail -n 200 "log/StarterLog.${glidein_slot_of[$1]}" | grep -aF "(pid:$1) "; }

# The history cannot tell, since an evicted job may catch the signal and exit with 0.
was_evicted() { starter_log "$1" | grep -am 1 -E 'Process exited|Shutdown(Fast|Graceful) all jobs' | grep -q Shutdown; }

# The history shows such a job as a success.
was_handed_back() { [[ $glidein_wrapper ]] && starter_log "$1" | grep -aq 'ERROR "The job wrapper failed'; }

end_payload() {
  local record=ended/history.${glidein_job_of[$1]} cpus=${glidein_cpus_of[$1]} began=${glidein_began[$1]} try
  local succeeded=0 duration=0 cpu_time=0 user='' outcome=failed
  # The startd writes it just after the starter has gone.
  for ((try = 0; try < 100; try++)); do
    [[ -e $record ]] && break
    is_alive "$glidein_startd" || break
    sleep 0.02
  done
  [[ -e $record ]] && read -r succeeded duration cpu_time user <<<"$(read_history "$record")"
  is_count "$cpu_time" && ((glidein_cpu_time += cpu_time))
  if was_evicted "$1"; then
    outcome=evicted
  elif ((succeeded)) && ! was_handed_back "$1"; then
    outcome=succeeded
  fi
  unset "glidein_began[$1]" "glidein_cpus_of[$1]" "glidein_job_of[$1]" "glidein_slot_of[$1]"
  [[ $outcome == succeeded ]] || ((glidein_failed += 1, glidein_lost += cpus * (glidein_age - began)))
  ((glidein_used_cpus -= cpus, glidein_idle_since = glidein_age))
  # A busy startd can be late. A test job without the job's environment would make a good wrapper look broken.
  [[ -e $record ]] || record=admitted.$1.ad
  note_outcome $outcome "$duration" "$user" "$record"
  rm -f "$record" "admitted.$1.ad"
}

is_idle() { ((${#glidein_began[@]} == 0)) && ! has_request; }

# A starter has its folder before it asks. The folder stays if it cannot be deleted.
has_starter() {
  local folder
  for folder in execute/*; do
    [[ -e $folder ]] && { [[ $folder != */dir_* ]] || is_alive "${folder#*/dir_}"; } && return
  done
  return 1
}
