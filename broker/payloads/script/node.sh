# Before HTCondor starts: the operator's setup and checks, and what the node has to offer.

run_setup() {
  local glidein_line glidein_number=0
  for glidein_line in "${glidein_setup[@]}"; do
    glidein_number=$((glidein_number + 1))
    eval "$glidein_line" || leave setup "setup line $glidein_number failed with status $?"
  done
  reset_shell
}

check_node() {
  local tool free scratch=${TMPDIR:-/tmp}
  ((EUID != 0)) || leave node "it does not run as root: submit it from an ordinary account"
  for tool in timeout mktemp mkfifo df awk grep sed; do
    command -v "$tool" >/dev/null || leave node "the node has no $tool"
  done
  { cd "$scratch" && glidein_dir=$(mktemp -d "$PWD/glidein.XXXXXXXX") && cd "$glidein_dir"; } ||
    leave node "cannot write to the scratch directory $scratch: set TMPDIR in setup"
  mkdir log spool execute tokens trial checks starting ended
  { write_program runs && ./runs; } 2>/dev/null ||
    leave node "cannot run programs in the scratch directory $scratch: set TMPDIR in setup"
  mkfifo wake timer cron_pipe || leave node "cannot make named pipes in the scratch directory $scratch: set TMPDIR in setup"
  free=$(df -Pk . | awk 'NR == 2 { print $4 }')
  ((free >= ${glidein_disk:-102400})) ||
    leave node "$scratch has $((free / 1024)) MB free, and the pilot needs $((${glidein_disk:-102400} / 1024)) MB"
}

# Lowers the slot's cpus or memory to what the batch system granted, where it names an amount.
limit_slot() {
  local -n amount=glidein_slot_$1
  [[ $2 =~ ^[1-9][0-9]*$ ]] && ((${amount:-$2} >= $2)) || return 0
  ((${amount:-$2} == $2)) || say "it offers $1 = $2 and not $amount, since the site granted no more"
  amount=$2
}

# A site's rules, or an operator's own arguments, can grant less than the pilot's shape.
size_slot() {
  local name memory=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-0}))}
  # For all of a node's memory, which is less than the hardware has, Slurm sets no variable.
  if [[ $SLURM_JOB_ID && $memory == 0 ]] && with_timeout 30s squeue -h --noconvert -j "$SLURM_JOB_ID" -O tres-alloc:; then
    memory=$(sed -n 's/.*\bmem=\([0-9]*\)M.*/\1/p' output)
  fi
  limit_slot cpus "$SLURM_CPUS_ON_NODE"
  [[ $memory == 1 ]] || limit_slot memory "$memory" # A cluster that keeps no count of memory says 1 MB.
  [[ -r $_CONDOR_MACHINE_AD ]] || return 0
  for name in cpus memory; do
    limit_slot "$name" "$(attribute "$_CONDOR_MACHINE_AD" $name)"
  done
}

validate() {
  local name status
  for name in "${glidein_validate[@]}"; do
    [[ -r $glidein_files/$name ]] || leave validation "the validation script $name did not arrive"
    # The copy may be executed, and has no byte-order mark or carriage returns to hide its interpreter.
    LC_ALL=C sed $'1s/^\xef\xbb\xbf//; s/\r$//' "$glidein_files/$name" >"checks/$name"
    chmod u+x "checks/$name"
    with_timeout 10m "./checks/$name"
    status=$?
    cat output
    ((status == 0)) || leave validation "validation by $name failed with status $status: $(last_output)"
  done
}
