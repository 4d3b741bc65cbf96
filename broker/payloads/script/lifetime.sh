# When the glidein retires and dies, by its wall time and by what its batch system granted.

glidein_granted_end=$glidein_never # As far as it cannot change.
glidein_batch_end=$glidein_never   # What Slurm or PBS last said.
glidein_next_batch_query=$((20000 * glidein_interval))

# The rule of the broker's `slot.lifetime`: sets the two times for a pilot that has so many seconds.
set_lifetime() {
  glidein_retires=$((glidein_start + $1 * 8 / 10))
  glidein_dies=$((glidein_start + $1 - ($1 < 3000 ? ($1 + 9) / 10 : 300)))
}

plan_lifetime() {
  local end=$glidein_granted_end
  lower end "$glidein_batch_end"
  glidein_retires=$glidein_never glidein_dies=$glidein_never
  ((end == glidein_never)) || set_lifetime $((end - glidein_start))
}

# granted_from START SECONDS
granted_from() { ! is_count "$1" || ! is_count "$2" || (($2 == 0)) || lower glidein_granted_end $(($1 + $2)); }
job_feature() { cat "$JOBFEATURES/$1" 2>/dev/null; }

read_granted_time() {
  local name
  granted_from "$glidein_start" "$glidein_walltime"
  granted_from "$glidein_start" "$PBS_WALLTIME"
  if [[ -d $JOBFEATURES ]]; then
    granted_from "$(job_feature jobstart_secs)" "$(job_feature wall_limit_secs)"
    lower glidein_granted_end "$(job_feature shutdowntime_job)"
  fi
  if [[ -r $_CONDOR_JOB_AD ]]; then
    for name in AllowedExecuteDuration AllowedJobDuration; do
      granted_from "$glidein_start" "$(attribute "$_CONDOR_JOB_AD" $name)"
    done
    lower glidein_granted_end "$(attribute "$_CONDOR_MACHINE_AD" GLIDEIN_ToDie)"
  fi
  if is_count "$SLURM_JOB_END_TIME"; then
    lower glidein_batch_end "$SLURM_JOB_END_TIME"
  else
    ask_batch_system with_timeout
  fi
  plan_lifetime
}

# ask_batch_system RUNNER. Slurm can imitate PBS's variables.
ask_batch_system() {
  if [[ $SLURM_JOB_ID ]]; then
    ask_slurm "$1"
  elif [[ $PBS_JOBID ]]; then
    ask_pbs "$1"
  fi
}

# ask_slurm RUNNER. The last job of an array has the array's id, for which squeue lists them all.
ask_slurm() {
  local end
  "$1" 30 env SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o '%A %e' || return
  end=$(awk -v id="$SLURM_JOB_ID" '$1 == id { print $2 }' output)
  if is_count "$end" && ((end > glidein_start)); then glidein_batch_end=$end; fi
}

# ask_pbs RUNNER. No variable has the limit, which a queue's default, a hook or shrink-to-fit may have set.
ask_pbs() {
  local start began=$glidein_start seconds
  "$1" 30 env TZ=UTC0 PATH="$PATH${PBS_O_PATH:+:$PBS_O_PATH}" qstat -f "$PBS_JOBID" || return
  seconds=$(awk -F '[ :]+' '/^    Resource_List.walltime = [0-9]+:[0-9]+:[0-9]+$/ { print $4 * 3600 + $5 * 60 + $6 }' output)
  is_count "$seconds" && ((seconds > 0)) || return
  # The job's time may have begun long before this script, in a prologue or a login.
  start=$(attribute output '    stime')
  if [[ $start ]] && start=$(date -u -d "$start" +%s 2>/dev/null) && ((start + seconds > glidein_start)); then
    lower began "$start"
  fi
  glidein_batch_end=$((began + seconds))
}

# An administrator can change a running job's limit, and then its variable is out of date.
follow_batch_system() {
  [[ $SLURM_JOB_ID || $PBS_JOBID ]] && ((glidein_age >= glidein_next_batch_query)) || return 0
  glidein_next_batch_query=$((glidein_age + 20000 * glidein_interval))
  ask_batch_system run_and_watch
  plan_lifetime
}
