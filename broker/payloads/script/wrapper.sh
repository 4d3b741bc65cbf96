# Stands in front of the operator's USER_JOB_WRAPPER, so that a broken one costs no job.
# While the file "wrapper_in_doubt" says why, a job that the wrapper did not start goes back to its queue.

# copy_sandbox PROGRAM: prints a new folder with the sandbox's small files, where PROGRAM is an empty script.
# shellcheck disable=SC2329  # Part of job_wrapper.
copy_sandbox() {
  local PATH=$glidein_path copy file
  copy=$(mktemp -d "$_CONDOR_SCRATCH_DIR/.glidein.XXXXXX") || return
  for file in "$_CONDOR_SCRATCH_DIR"/{*,.*}; do
    [[ -f $file && ${file##*/} != "$1" ]] && (($(stat -Lc %s "$file") < 1 << 20)) && cp -p "$file" "$copy"
  done
  echo '#!/bin/sh' >"$copy/$1"
  chmod +x "$copy/$1"
  echo "$copy"
}

# Runs the wrapper on the same arguments, but with a program that cannot fail.
# In the real sandbox it could find the job's program and run it again, or overwrite the job's output.
# shellcheck disable=SC2329  # Part of job_wrapper.
run_stand_in() (
  local sandbox=$_CONDOR_SCRATCH_DIR copy variable
  copy=$(copy_sandbox "${1##*/}") && cd "$copy" || exit
  trap 'PATH=$glidein_path rm -rf "$copy"' EXIT
  for variable in $(compgen -e); do
    [[ ${!variable} != "$sandbox" ]] || export "$variable=$copy"
  done
  _CONDOR_WRAPPER_ERROR_FILE=$copy/.error "$(PATH=$glidein_path type -P timeout)" -k 5 "$glidein_quick_seconds" \
    "$glidein_wrapper" "$copy/${1##*/}" "${@:2}"
) </dev/null &>/dev/null

# The environment is the job's, so its PATH stays as it is.
# shellcheck disable=SC2329  # It becomes the program job_wrapper.
run_wrapper() {
  if [[ ! -x $glidein_wrapper ]]; then
    hand_back "the wrapper $glidein_wrapper cannot be run"
  elif [[ ! -s $glidein_dir/wrapper_in_doubt ]]; then
    exec "$glidein_wrapper" "$@"
  fi
  (trap - INT QUIT && exec "$glidein_wrapper" "$@") <&0 & # Bash would have it ignore these signals.
  local job=$! signal status doubt
  exec &>/dev/null
  for signal in HUP INT QUIT TERM USR1 USR2 TSTP; do
    # shellcheck disable=SC2064  # They are meant to be filled in now.
    trap "kill -$signal $job" "$signal"
  done
  set -m # The timer gets a process group, so that its sleep can be ended with it.
  (PATH=$glidein_path sleep "$glidein_quick_seconds" && trust_wrapper) &
  set +m
  while kill -0 "$job"; do wait "$job"; done # A signal ends the wait.
  wait "$job"
  status=$?
  kill -KILL -- "-$!"
  if ((status == 0)); then
    trust_wrapper
  elif read -r doubt <"$glidein_dir/wrapper_in_doubt"; then
    run_stand_in "$@" && trust_wrapper
    (($? == status)) && hand_back "$doubt"
  fi
  exit "$status"
}

# shellcheck disable=SC2329  # Part of job_wrapper.
trust_wrapper() { : >"$glidein_dir/wrapper_in_doubt"; }

# A starter that finds a wrapper's error file has the job queued again.
# shellcheck disable=SC2329  # Part of job_wrapper.
hand_back() {
  echo "$1" >"$_CONDOR_WRAPPER_ERROR_FILE"
  echo "$1" >>"$glidein_dir/handed_back"
  exit 1
}

install_wrapper() {
  local glidein_path=$PATH
  glidein_wrapper=$(setting USER_JOB_WRAPPER)
  [[ $glidein_wrapper ]] || return 0
  write_program job_wrapper "$(
    declare -p glidein_dir glidein_path glidein_wrapper glidein_quick_seconds
    declare -f copy_sandbox run_stand_in run_wrapper trust_wrapper hand_back
  )" 'run_wrapper "$@"'
  echo "USER_JOB_WRAPPER = $glidein_dir/job_wrapper" >>"$CONDOR_CONFIG"
}
