# Payloads as they start and end. Each is known by the process id of its starter.

declare -A glidein_began=() glidein_cpus_of=() glidein_job_of=() glidein_slot_of=()
glidein_asked_at=0 glidein_idle_since=0

# HTCondor's starter runs this hook before it fetches a job's input, and waits for it.
# A status from 300 up hands the job back to its queue; a lower one would put it on hold.
# shellcheck disable=SC2329  # It becomes a program of its own.
ask_to_start() {
  local request=$glidein_dir/starting/$PPID answer=''
  if cat >"$request.ad" && exec <"$request.ad" && echo "$_CONDOR_MACHINE_AD" >"$request.machine" &&
    mkfifo "$request.answer" && exec 3<>"$request.answer" && : >"$request.ready" && echo 1<>"$glidein_dir/wake"; then
    read -rt 300 answer <&3
  fi
  if [[ $answer != yes ]]; then
    printf '%s\n' 'HookStatusCode = 300' 'HookStatusMessage = "The glidein no longer takes this job."'
  elif [[ $glidein_next_hook ]]; then
    "$glidein_next_hook"
  fi
}

# It joins the hooks that the operator's settings name.
install_hook() {
  local keyword=GLIDEIN glidein_next_hook=''
  if [[ ${glidein_settings^^} == *HOOK_KEYWORD* ]]; then
    keyword=$(setting STARTER_JOB_HOOK_KEYWORD || setting STARTER_DEFAULT_JOB_HOOK_KEYWORD || echo $keyword)
    glidein_next_hook=$(setting "${keyword}_HOOK_PREPARE_JOB_BEFORE_TRANSFER")
  fi
  write_program hook "$(declare -p glidein_dir glidein_next_hook && declare -f ask_to_start)" ask_to_start
  printf '%s\n' "STARTER_JOB_HOOK_KEYWORD = $keyword" \
    "${keyword}_HOOK_PREPARE_JOB_BEFORE_TRANSFER = $glidein_dir/hook" >>"$CONDOR_CONFIG"
}

answer_starters() {
  local request answer
  for request in starting/*.ready; do
    [[ -e $request ]] || continue
    request=${request%.ready}
    look_for_order_after 500
    watch_payloads
    judge_node
    settle_terms
    answer=no
    meets_terms "$request.ad" && answer=yes && admit "${request#*/}" "$request.ad" "$(<"$request.machine")"
    echo $answer 1<>"$request.answer"
    rm -f "$request".*
    glidein_asked_at=$glidein_age
  done
}

# admit STARTER JOB_AD MACHINE_AD
admit() {
  local cpus job slot
  check_wrapper_once "$@"
  cpus=$(attribute "$3" Cpus) slot=$(attribute "$3" Name) job=$(attribute "$2" GlobalJobId)
  is_count "$cpus" || cpus=1
  job=${job//\"/} slot=${slot#\"}
  rm -f "ended/history.$job" # Of an earlier try that was handed back.
  cp "$3" machine.ad
  count_time
  ((glidein_jobs += 1, glidein_used_cpus += cpus))
  glidein_began[$1]=$glidein_age glidein_cpus_of[$1]=$cpus glidein_job_of[$1]=$job glidein_slot_of[$1]=${slot%%@*}
}

watch_payloads() {
  local starter
  count_time
  for starter in "${!glidein_began[@]}"; do
    kill -0 "$starter" || end_payload "$starter"
  done 2>/dev/null
  settle_terms
}

# Prints whether the job succeeded, the milliseconds that it ran and of CPU that it used, and its user.
read_history() {
  awk -F ' = ' '{ ad[$1] = $2 } END {
    printf "%d %.0f %.0f %s\n", (ad["ExitBySignal"] == "false" && ad["ExitCode"] == ad["JobSuccessExitCode"] + 0),
      ad["JobDuration"] * 1000, (ad["RemoteUserCpu"] + ad["RemoteSysCpu"]) * 1000, ad["User"] }' "$1"
}

# The history cannot tell, since an evicted job may catch the signal and exit with 0.
was_evicted() {
  tail -n 200 "log/StarterLog.${glidein_slot_of[$1]}" | grep -aF "(pid:$1) " |
    grep -am 1 -E 'Process exited|Shutdown(Fast|Graceful) all jobs' | grep -q Shutdown
}

end_payload() {
  local record=ended/history.${glidein_job_of[$1]} cpus=${glidein_cpus_of[$1]} began=${glidein_began[$1]} try
  local succeeded=0 duration=0 cpu_time=0 user='' outcome=failed
  # The startd writes it just after the starter has gone.
  for ((try = 0; try < 100; try++)); do
    [[ -e $record ]] && break
    is_alive "$glidein_startd" && sleep 0.02
  done
  [[ -e $record ]] && IFS=' ' read -r succeeded duration cpu_time user <<<"$(read_history "$record")"
  is_count "$cpu_time" && ((glidein_cpu_time += cpu_time))
  if was_evicted "$1"; then
    outcome=evicted
  elif ((succeeded)); then
    outcome=succeeded
  fi
  unset "glidein_began[$1]" "glidein_cpus_of[$1]" "glidein_job_of[$1]" "glidein_slot_of[$1]"
  [[ $outcome == succeeded ]] || ((glidein_failed += 1, glidein_lost += cpus * (glidein_age - began)))
  ((glidein_used_cpus -= cpus, glidein_idle_since = glidein_age))
  note_outcome $outcome "$duration" "$user" "$record"
  rm -f "$record"
}

is_idle() {
  local requests=(starting/*.ready)
  ((${#glidein_began[@]} == 0)) && [[ ! -e ${requests[0]} ]]
}
