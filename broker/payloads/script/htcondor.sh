# Finds HTCondor, and writes its configuration.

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

setting() { "$glidein_release/bin/condor_config_val" "$1" 2>/dev/null; }

# write_program NAME LINE... With -p, bash skips BASH_ENV, through which Lmod would load for each payload.
write_program() {
  printf '%s\n' "#!$BASH -p" "${@:2}" >"$1"
  chmod 700 "$1"
}

configure() {
  local update_interval=300
  lower update_interval $((glidein_idle_timeout / 4 + 1))
  lower update_interval $((10 * glidein_interval))
  cat <<END
$glidein_attributes
GLIDEIN_Job_Id = "$glidein_job_id"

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

UPDATE_INTERVAL = $update_interval
# In case this script is killed and HTCondor is not.
STARTD_NOCLAIM_SHUTDOWN = $((glidein_idle_timeout + 10))

$glidein_settings
STARTD_ATTRS = \$(STARTD_ATTRS) $(sed -n 's/^STARTD_ATTRS = //p' <<<"$glidein_attributes")
STARTD_ATTRS = \$(STARTD_ATTRS) GLIDEIN_Job_Id
STARTD_PER_JOB_HISTORY_DIR = \$(LOCAL_DIR)/ended
STARTD_CRON_JOBLIST = \$(STARTD_CRON_JOBLIST) GLIDEIN
STARTD_CRON_GLIDEIN_EXECUTABLE = \$(LOCAL_DIR)/cron_job
STARTD_CRON_GLIDEIN_MODE = WaitForExit
STARTD_CRON_GLIDEIN_PERIOD = 5
# A small job on a large job's claim would leave the other cores unused.
START = (\$(START)) && (DynamicSlot =!= true || (\$(MODIFY_REQUEST_EXPR_REQUESTCPUS) < Cpus) =!= true)
# It never runs another pilot as a job.
START = (\$(START)) && TARGET.GlideinFactory is undefined && $glidein_start_clause
END
}

prepare_htcondor() {
  glidein_name=glidein_${glidein_dir##*.} glidein_job_id=${PILOT_JOB_ID//[\"\\\$[:cntrl:]]/}
  configure >"$CONDOR_CONFIG"
  with_timeout 2m "$glidein_release/bin/condor_config_val" START || leave htcondor "HTCondor cannot start: $(last_output)"
  install_wrapper
  install_hooks
}
