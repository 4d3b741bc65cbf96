# The report of what the glidein has achieved. Times are milliseconds, and all but startup are times cores.

glidein_jobs=0 glidein_failed=0 glidein_cpu_time=0
glidein_lost=0 glidein_waiting=0 glidein_draining=0
glidein_startup=''    # Set once it can take a payload.
glidein_counted=0     # The age up to which time has been counted.
glidein_used_cpus=0   # By running payloads.
glidein_is_draining=0 # Whether free cores are closed to payloads.
glidein_slot_cpus=$glidein_cpus glidein_slot_memory=$glidein_memory
glidein_slot_disk='' glidein_slot_gpus='' glidein_system=''
glidein_printed_at=0 glidein_printed_counts=''

count_time() {
  read_clocks
  if [[ $glidein_startup ]]; then
    local free=$(((glidein_slot_cpus - glidein_used_cpus) * (glidein_age - glidein_counted)))
    ((free > 0)) || free=0
    if ((glidein_is_draining)); then ((glidein_draining += free)); else ((glidein_waiting += free)); fi
  fi
  glidein_counted=$glidein_age
}

end_startup() {
  count_time
  glidein_startup=$glidein_age
  : "${glidein_slot_cpus:=$(nproc)}"
}

# describe_work FINAL: sets glidein_work. A payload counts as busy until it has failed.
describe_work() {
  local cpus=$glidein_slot_cpus name
  [[ $cpus ]] || cpus=$(nproc)
  local age=$glidein_counted cpu_time=$glidein_cpu_time lost=$glidein_lost
  local startup=$((${glidein_startup:-$age} * cpus)) waiting=$glidein_waiting draining=$glidein_draining
  local busy=$((age * cpus - startup - waiting - draining - lost))
  ((busy > 0)) || busy=0
  local idle=0
  [[ $glidein_startup ]] && ((!glidein_used_cpus && age > glidein_idle_since)) && idle=$((age - glidein_idle_since))
  glidein_work="final=$1 jobs=$glidein_jobs failed=$glidein_failed"
  for name in age busy lost startup waiting draining idle cpu_time; do
    printf -v glidein_work '%s %s=%d.%03d' "$glidein_work" $name $((name / 1000)) $((name % 1000))
  done
  glidein_work+=" cpus=$cpus memory=$glidein_slot_memory disk=$glidein_slot_disk gpus=$glidein_slot_gpus"
  glidein_work+=" system=${glidein_system//[^[:alnum:]_.-]/} node=${HOSTNAME//[^[:alnum:]_.-]/}"
}

print_work() {
  describe_work "$1"
  echo "pilot work: $glidein_work"
  glidein_printed_at=$glidein_age glidein_printed_counts=$2
}

# The gaps grow with its age: a kill loses a small share of the account, and two days make few lines.
print_work_if_due() {
  local counts="$glidein_jobs $glidein_used_cpus" gap=$((glidein_age / 20 + 1000))
  [[ $counts != "$glidein_printed_counts" ]] || gap=$((gap * 4))
  ((glidein_age - glidein_printed_at < (gap < 600000 ? gap : 600000))) || print_work 0 "$counts"
}
