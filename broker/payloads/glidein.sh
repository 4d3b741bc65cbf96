#!/bin/bash
# A glidein: joins an HTCondor pool, and offers this batch job's resources as one partitionable slot.
# Its exit status and its last line on standard error say why it ended.
# Setup lines run in this shell, so every global of ours starts with "glidein_".
# shellcheck disable=SC2154  # The settings are assigned just below.

# The broker writes the settings here.

declare -rA glidein_status=(
  [fine]=0 [setup]=10 [node]=11 [validation]=12 [no_htcondor]=13 [checksum]=14 [token]=15 [never_joined]=16
  [htcondor]=17
)
glidein_start=$(date +%s)
glidein_files=$(cd "${PILOT_FILES:-.}" && pwd)
glidein_ending=(setup "the setup lines ended the glidein")
glidein_dir='' glidein_child='' glidein_master=''
# Some batch systems pass no PATH, and few pass the folder of condor_master.
export PATH=$PATH:/usr/sbin

say() { printf '%s glidein: %s\n' "$(date -u +%FT%TZ)" "$*"; }
leave() { glidein_ending=("$1" "$2"); exit; }
age() { echo $(($(date +%s) - glidein_start)); }
last_line() { grep -ahE "${2:-.}" "$1" 2>/dev/null | tail -n 1 | tr -d '\000-\037' | cut -c 1-300; }

# shellcheck disable=SC2329  # The EXIT trap calls it.
clean_up() {
  trap '' TERM INT HUP USR1 USR2 XCPU
  set +eu
  [[ $glidein_child ]] && kill -TERM "$glidein_child" 2>/dev/null
  [[ $glidein_master ]] && kill -QUIT "$glidein_master" 2>/dev/null
  wait ${glidein_child:+"$glidein_child"} ${glidein_master:+"$glidein_master"} $$ 2>/dev/null
  if [[ $glidein_dir ]]; then
    [[ ${glidein_ending[0]} == fine ]] || tail -n 25 "$glidein_dir"/log/{Master,Start}Log 2>/dev/null
    cd / && chmod -R u+rwX "$glidein_dir" 2>/dev/null
    rm -rf "$glidein_dir"
  fi
  printf 'glidein: %s\n' "${glidein_ending[1]//$'\n'/ }" >&2
  exit "${glidein_status[${glidein_ending[0]}]}"
}

# Runs a command so that a signal interrupts the wait, and ends the command and its children.
with_timeout() {
  timeout -k 5 "$@" </dev/null >"$glidein_dir/output" 2>&1 &
  glidein_child=$!
  wait "$glidein_child"
  local status=$?
  glidein_child=
  ((status == 124)) && echo "no answer in $1" >>"$glidein_dir/output"
  return "$status"
}
last_output() { last_line "$glidein_dir/output"; }

run_setup() {
  local glidein_line glidein_number=0
  for glidein_line in "${glidein_setup[@]}"; do
    glidein_number=$((glidein_number + 1))
    eval "$glidein_line" || leave setup "setup line $glidein_number failed with status $?"
  done
  set +eu
}

check_node() {
  local tool free scratch=${TMPDIR:-/tmp}
  ((EUID != 0)) || leave node "it does not run as root: submit it from an ordinary account"
  for tool in timeout mktemp df awk grep sed; do
    command -v "$tool" >/dev/null || leave node "the node has no $tool"
  done
  { cd "$scratch" && glidein_dir=$(mktemp -d "$PWD/glidein.XXXXXXXX") && cd "$glidein_dir"; } ||
    leave node "cannot write to the scratch directory $scratch: set TMPDIR in setup"
  mkdir log spool execute tokens checks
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
  glidein_slot_cpus=$glidein_cpus glidein_slot_memory=$glidein_memory
  # For all of a node's memory, which is less than the hardware has, Slurm sets no variable.
  if [[ $SLURM_JOB_ID && $memory == 0 ]] && with_timeout 30s squeue -h --noconvert -j "$SLURM_JOB_ID" -O tres-alloc:; then
    memory=$(sed -n 's/.*\bmem=\([0-9]*\)M.*/\1/p' output)
  fi
  limit_slot cpus "$SLURM_CPUS_ON_NODE"
  [[ $memory == 1 ]] || limit_slot memory "$memory" # A cluster that keeps no count of memory says 1 MB.
  [[ -r $_CONDOR_MACHINE_AD ]] || return 0
  for name in cpus memory; do
    limit_slot "$name" "$(sed -n "s/^${name^} = //p" "$_CONDOR_MACHINE_AD")"
  done
}

take_token() {
  [[ -r $glidein_files/$glidein_token ]] || leave token "the token file $glidein_token did not arrive"
  (umask 077 && grep -av '^ *#' "$glidein_files/$glidein_token" | grep -aoE 'eyJ[A-Za-z0-9._=-]+' >tokens/pool) ||
    leave token "$glidein_token holds no IDTOKEN in plain text"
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

unpack_tarball() {
  local fetch=(cp "$glidein_tarball" condor.tar) sum
  if [[ $glidein_tarball != /* ]]; then
    fetch=(curl -fsSL --retry 3 -o condor.tar "$glidein_tarball")
    command -v curl >/dev/null || fetch=(wget -nv -t 4 -O condor.tar "$glidein_tarball")
  fi
  with_timeout 20m "${fetch[@]}" || leave no_htcondor "cannot fetch the HTCondor tarball: $(last_output)"
  sum=$(sha256sum <condor.tar)
  [[ ${sum%% *} == "$glidein_sha256" ]] ||
    leave checksum "the HTCondor tarball has the SHA-256 ${sum%% *}, not $glidein_sha256"
  mkdir condor
  with_timeout 20m tar -xf condor.tar -C condor || leave no_htcondor "cannot unpack the HTCondor tarball: $(last_output)"
  rm condor.tar
}

find_htcondor() {
  local master
  if [[ $glidein_tarball ]]; then
    unpack_tarball
    master=$(find "$PWD/condor" -path '*/sbin/condor_master' | head -n 1)
    [[ $master ]] || leave no_htcondor "the HTCondor tarball has no sbin/condor_master"
  else
    master=$(command -v condor_master) ||
      leave no_htcondor "the node has no condor_master: put it on the PATH in setup, or give a tarball"
  fi
  master=$(readlink -f "$master")
  glidein_release=${master%/*/*}
  glidein_libexec=$glidein_release/libexec
  [[ ! -d $glidein_libexec/condor ]] || glidein_libexec+=/condor
  # Inherit neither settings nor security sessions from an HTCondor that started this job.
  unset "${!_CONDOR_@}" "${!_condor_@}" CONDOR_INHERIT CONDOR_PRIVATE_INHERIT CONDOR_PARENT_ID CONDOR_PROCD_ADDRESS \
    CONDOR_PROCD_ADDRESS_BASE CONDOR_IDS
  export CONDOR_CONFIG=$glidein_dir/condor_config
}

configure() {
  local job_id=${PILOT_JOB_ID:-} never=2147483647 retire die
  retire=${glidein_retire_after:+$((glidein_start + glidein_retire_after))}
  die=${glidein_die_after:+$((glidein_start + glidein_die_after))}
  cat <<END
$glidein_attributes
GLIDEIN_Job_Id = "${job_id//[\"\\\$[:cntrl:]]/}"
GLIDEIN_ToRetire = ${retire:-$never}
GLIDEIN_ToDie = ${die:-$never}

RELEASE_DIR = $glidein_release
LIBEXEC = $glidein_libexec
LOCAL_DIR = $glidein_dir
LOCAL_CONFIG_DIR =
DAEMON_LIST = MASTER STARTD
MASTER_NAME = $glidein_name
STARTD_NAME = $glidein_name
UID_DOMAIN = $glidein_name
FILESYSTEM_DOMAIN = $glidein_name

COLLECTOR_HOST = $glidein_collector
CCB_ADDRESS = \$(COLLECTOR_HOST)
# A schedd with the same private network name would connect directly, past CCB.
PRIVATE_NETWORK_NAME = $glidein_name
USE_SHARED_PORT = false
WANT_UDP_COMMAND_SOCKET = false

# Beyond its own daemons, it trusts only sessions whose keys it gave to its collector.
SEC_TOKEN_DIRECTORY = \$(LOCAL_DIR)/tokens
SEC_TOKEN_SYSTEM_DIRECTORY = \$(LOCAL_DIR)/tokens
SEC_PASSWORD_DIRECTORY = \$(SPOOL)
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS
SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS
SEC_DEFAULT_ENCRYPTION = REQUIRED
SEC_DEFAULT_INTEGRITY = REQUIRED
SEC_ENABLE_REMOTE_ADMINISTRATION = true
# Else it offers its family session to a collector on the same node, which rejects every update.
SEC_USE_FAMILY_SESSION = false

NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_1 = 100%${glidein_gpus:+, GPUs=$glidein_gpus}
SLOT_TYPE_1_PARTITIONABLE = true
# Else a newer HTCondor keeps a slot that lacks its GPUs, marked as broken.
SLOT_CONFIG_FAILURE_MODE = ABORT
${glidein_slot_cpus:+NUM_CPUS = $glidein_slot_cpus}
${glidein_slot_memory:+MEMORY = $glidein_slot_memory}
${glidein_disk:+DISK = $glidein_disk}
$([[ $glidein_gpus ]] && echo 'use feature : GPUs' || echo 'STARTD_DETECT_GPUS =')
# Not rounded up, so that as many jobs fit as the broker counted on.
MODIFY_REQUEST_EXPR_REQUESTMEMORY = max({RequestMemory, 1})
START = true
RUNBENCHMARKS = false

# These need root, or a node of its own.
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
MOUNT_PRIVATE_DEV_SHM = false
PER_JOB_NAMESPACES = false
ENABLE_KERNEL_TUNING = false
PREEN =

# An idle startd looks at the clock only when it updates the collector.
UPDATE_INTERVAL = $((glidein_idle_timeout < 1200 ? glidein_idle_timeout / 4 + 1 : 300))
STARTD_NOCLAIM_SHUTDOWN = $((glidein_idle_timeout < 10 ? 10 : glidein_idle_timeout))
STARTD.DAEMON_SHUTDOWN = NumDynamicSlots =?= 0 && PartitionableSlot =?= true && time() >= GLIDEIN_ToRetire

$glidein_settings
STARTD_ATTRS = \$(STARTD_ATTRS) $(sed -n 's/^STARTD_ATTRS = //p' <<<"$glidein_attributes")
STARTD_ATTRS = \$(STARTD_ATTRS) GLIDEIN_Job_Id GLIDEIN_ToRetire GLIDEIN_ToDie
# It never runs another pilot as a job.
START = (\$(START)) && time() < GLIDEIN_ToRetire && TARGET.GlideinFactory is undefined
END
}

start_htcondor() {
  local left=0 # No limit.
  if [[ $glidein_die_after ]]; then
    left=$((glidein_die_after - $(age)))
    ((left > 0)) || leave fine "it reached its wall time before HTCondor could start"
  fi
  with_timeout 2m "$glidein_release/bin/condor_config_val" START || leave htcondor "HTCondor cannot start: $(last_output)"
  timeout --foreground -s QUIT -k 25 "$left" "$glidein_release/sbin/condor_master" -f </dev/null >log/output 2>&1 &
  glidein_master=$!
}

# The master would outlive its startd, or start another.
is_running() { kill -0 "$glidein_master" 2>/dev/null && ! grep -qs 'The STARTD (pid [0-9]*) \(exited\|died\)' log/MasterLog; }

has_joined() {
  compgen -G 'log/StarterLog.slot*' >/dev/null && return
  with_timeout 20s "$glidein_release/bin/condor_status" -constraint "UidDomain == \"$glidein_name\"" -af UidDomain &&
    grep -qx "$glidein_name" output
}

# Waits five minutes for a slow node, but only half a minute once the collector has failed it.
join_pool() {
  local began=$SECONDS trouble='' pause=1
  until has_joined; do
    trouble=$(last_line log/StartLog 'DENIED|AUTHENTICATE:|[Ff]ailed to (connect|start)|attempt to connect|Can.t (find|resolve)')
    if ! is_running; then
      [[ $trouble ]] || check_startd
      (($(age) < ${glidein_retire_after:-2147483647})) || [[ $trouble ]] || return 0
    elif ((SECONDS - began < 30)) || { [[ ! $trouble ]] && ((SECONDS - began < 300)); }; then
      with_timeout 1m sleep $((pause++ / 10 + 1))
      continue
    fi
    leave never_joined "it never joined the pool at $glidein_collector: ${trouble:-the collector does not list its slot}"
  done
  say "joined the pool at $glidein_collector as $glidein_name"
}

check_startd() {
  grep -qsE 'EXITING WITH STATUS (0|99)$' log/StartLog && return
  [[ $glidein_gpus ]] && grep -qs 'Ran out of system resources' log/StartLog &&
    leave node "HTCondor finds fewer GPUs on the node than the pilot's $glidein_gpus"
  cat log/output log/MasterLog log/StartLog >output 2>/dev/null
  leave htcondor "HTCondor stopped by itself: $(last_line output 'ERROR|[Ee]rror|died due to|exited with status')"
}

await_end() {
  while is_running; do with_timeout 1m sleep 2; done
  (($(age) < ${glidein_die_after:-2147483647})) || leave fine "it reached its wall time"
  check_startd
  grep -qs 'No resources have been claimed' log/StartLog* && leave fine "it left for lack of work"
  grep -qs 'DaemonShutdown.*TRUE' log/StartLog* && leave fine "it retired ahead of its wall time"
  leave fine "it was told to leave by its pool"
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
take_token
validate
find_htcondor
glidein_name=glidein_${glidein_dir##*.}
configure >"$CONDOR_CONFIG"
start_htcondor
join_pool
await_end
